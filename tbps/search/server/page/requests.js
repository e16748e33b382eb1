// Talking to the server, and showing its pictures.
// Every address is relative, so that a proxy can serve the page below any path.

/** The response, or an error whose message a user can read. */
export async function request(url, { seconds = 60, ...options } = {}) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(1000 * seconds) }).catch((error) => {
    if (error.name === "TimeoutError") throw new Error("The server did not answer in time. Try again.");
    throw new Error("The server does not answer. Is `tbps serve` still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) location.reload(); // which shows the login, and keeps the search
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error ?? `The request failed (${response.status}).`), { gone: body.gone });
}

export async function ask(url, options) {
  return (await request(url, options)).json();
}

export function download(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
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
