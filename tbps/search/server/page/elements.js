// Queries and file names reach the page through textContent and value alone, so they stay text.
export const part = (id) => document.getElementById(id);
export const fromTemplate = (id) => part(id).content.firstElementChild.cloneNode(true);

/** A time of the server's, as its clock shows it, whatever the browser's zone. */
export const reading = (time) => time.slice(0, 19).replace("T", " ");

export function say(id, message, isError = false) {
  part(id).textContent = message;
  part(id).classList.toggle("error", isError);
}

/** An open dialog has an entry in the history, so that Back closes it and keeps the search. */
export function openDialog(dialog) {
  history.pushState({ ...history.state, dialog: true }, "");
  dialog.showModal();
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.addEventListener("close", () => history.state?.dialog && !document.querySelector("dialog[open]") && history.back());
  dialog.addEventListener("click", (event) => {
    const { left, top, right, bottom } = dialog.getBoundingClientRect();
    const isInside = left <= event.clientX && event.clientX <= right && top <= event.clientY && event.clientY <= bottom;
    if (event.target === dialog && !isInside) dialog.close();
  });
}
history.replaceState({ ...history.state, dialog: false }, ""); // after a reload
