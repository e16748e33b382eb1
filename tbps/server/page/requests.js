// Talking to the server, and showing its pictures.
const TIME_LIMIT = 60_000; // milliseconds

/** The response, or an error whose message a user can read. */
export async function request(url, options = {}) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIME_LIMIT) }).catch((error) => {
    if (error.name === "TimeoutError") throw new Error("The server did not answer within a minute. Try again.");
    throw new Error("The server does not answer. Is `tbps serve` still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The request failed (${response.status}).`);
}

export async function ask(url, options) {
  return (await request(url, options)).json();
}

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
    const note = Object.assign(document.createElement("span"), { className: "missing" });
    note.textContent = "This picture cannot be shown.";
    image.replaceWith(note);
    await request(url).catch((error) => (note.textContent = error.message));
  };
  holder.replaceChildren(image);
}
