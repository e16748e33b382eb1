// Queries and file names reach the page through textContent and value alone, so they stay text.
export const part = (id) => document.getElementById(id);
export const fromTemplate = (id) => part(id).content.firstElementChild.cloneNode(true);

/** A time of the server's, as its clock shows it, whatever the browser's zone. */
export const reading = (time) => time.slice(0, 19).replace("T", " ");

export const counted = (count) => (count === 1 ? "1 match" : `${count} matches`);
export const span = (className, textContent) => Object.assign(document.createElement("span"), { className, textContent });

export function say(id, message, isError = false) {
  part(id).textContent = message;
  part(id).classList.toggle("error", isError);
}

/** Says what happened while the user was elsewhere. It shows above any dialog, until their next click. */
export function notify(message) {
  part("notice").hidePopover();
  part("notice").textContent = message;
  part("notice").showPopover();
}

export function showVerdict(element, match, otherwise = "") {
  element.textContent = match.verdict || otherwise;
  element.dataset.fits = match.fits;
}

/** An open dialog has an entry in the history, so that Back closes it and keeps the search. */
export function openDialog(dialog) {
  history.pushState({ ...history.state, dialog: true }, "");
  dialog.showModal();
}

/** Adds to what this entry of the history keeps for Back and for a reload. */
export function remember(state) {
  history.replaceState({ ...history.state, ...state }, "");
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
remember({ dialog: false }); // after a reload

// If a double click's first half opens or closes a dialog, its second must not hit what has come under the pointer.
let dialogAtFirstClick = null;
function ignoreSecondClick(event) {
  const dialog = document.querySelector("dialog[open]");
  if (event.detail === 1) dialogAtFirstClick = dialog;
  if (event.detail < 2 || dialog === dialogAtFirstClick) return;
  event.preventDefault();
  event.stopPropagation();
}
for (const type of ["mousedown", "click"]) addEventListener(type, ignoreSecondClick, { capture: true });
