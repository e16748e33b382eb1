// Talking to the server, and showing its pictures.
// Every address is relative, so that a proxy can serve the page below any path.
import { span } from "./elements.js";

let user = ""; // whom the page was opened for
let deliveries = 0; // how many downloads are being made
export let isLeaving = false;

/** The server then refuses this page once someone else has logged in, since all tabs share one cookie. */
export function speakFor(name) {
  user = name ?? "";
}

function leave(address) {
  if (isLeaving) return;
  isLeaving = true;
  location.replace(address);
}

/** Goes to the login form, which says that the session has ended, and then comes back to this search. */
function logInAgain() {
  const search = new URLSearchParams(location.search);
  search.set("ended", deliveries ? "saving" : "");
  leave(`./?${search}`);
}

/** The response, or an error whose message a user can read. With a `body` or with `json`, it is a POST. */
export async function request(url, { seconds = 60, json, body = JSON.stringify(json), signal } = {}) {
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    body,
    headers: { "Page-User": encodeURIComponent(user), ...(json && { "Content-Type": "application/json" }) },
    signal: AbortSignal.any([AbortSignal.timeout(1000 * seconds), signal].filter(Boolean)),
  }).catch((error) => {
    if (error.name === "TimeoutError") throw new Error("The server did not answer in time. Try again.");
    throw new Error("The server does not answer. Is `tbps serve` still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) logInAgain();
  if (response.status === 409) leave("./"); // for the other user's page, without this one's search
  const refusal = await response.json().catch(() => ({}));
  throw Object.assign(new Error(refusal.error ?? `The request failed (${response.status}).`), { gone: refusal.gone });
}

export async function ask(url, options) {
  return (await request(url, options)).json();
}

/** Downloads the `name` and `blob` that `make` resolves to, and gives them back. */
export async function deliver(make) {
  deliveries++;
  const file = await make().finally(() => deliveries--);
  const href = URL.createObjectURL(file.blob);
  Object.assign(document.createElement("a"), { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return file;
}

addEventListener("beforeunload", (event) => {
  if (deliveries && !isLeaving) event.preventDefault(); // the browser then asks
});

/** Stops the loading of the pictures in `holder`, since a browser has only a few connections. */
export function stopPictures(holder) {
  for (const image of holder.querySelectorAll("img")) {
    image.onerror = null;
    image.removeAttribute("src");
  }
}

/** Puts a new picture into `holder`. An element that was used again would show the last person while it loads. */
export function showPicture(holder, url, description = "") {
  stopPictures(holder);
  const image = Object.assign(new Image(), { alt: description, src: url });
  image.onerror = async () => {
    const note = span("missing", "This picture cannot be shown.");
    image.replaceWith(note);
    await request(url).catch((error) => (note.textContent = error.message));
  };
  holder.replaceChildren(image);
}
