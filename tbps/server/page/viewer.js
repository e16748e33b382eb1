// The dialog that shows one match on its whole frame, with the other sightings of its track.
import { ask, showPicture, stopPictures } from "./requests.js";

const dialog = document.querySelector("dialog");
const part = (id) => document.getElementById(id);
let matches = [];
let shown = 0;
let onClose = () => {};
let turn = 0;

function showSighting(sighting) {
  showPicture(part("frame"), `${sighting.url}?size=${sighting.box ? "frame" : "large"}`, sighting.name);
  part("span").textContent = [sighting.when, sighting.where].filter(Boolean).join(", ");
  for (const button of part("sightings").children) button.ariaPressed = button.dataset.key === sighting.key;
}

function sightingButton(sighting, match) {
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: sighting.where });
  button.dataset.key = sighting.key;
  button.ariaPressed = sighting.key === match.key;
  button.onclick = () => showSighting(sighting);
  showPicture(button, sighting.url);
  return button;
}

async function show(place) {
  const match = matches[place];
  if (!match) return;
  const mine = ++turn;
  shown = place;
  part("caption").textContent = `${place + 1}. ${match.name} (score ${match.score.toFixed(3)}, number ${match.number})`;
  // A disabled button would lose the focus, so these only say that they lead nowhere.
  part("previous").ariaDisabled = place === 0;
  part("next").ariaDisabled = place === matches.length - 1;
  if (part("sightings").contains(document.activeElement)) part("close").focus();
  stopPictures(part("sightings"));
  part("sightings").replaceChildren();
  showSighting(match);
  if (match.track === undefined) return;
  const sightings = await ask(`/api/sightings/${match.key}`).catch(() => []);
  if (mine === turn) part("sightings").replaceChildren(...sightings.map((one) => sightingButton(one, match)));
}

/** `closed` is called with the place of the match that was seen last. */
export function openViewer(all, place, closed) {
  [matches, onClose] = [all, closed];
  show(place);
  dialog.showModal();
}

export function closeViewer() {
  onClose = () => {};
  dialog.close();
}

part("previous").onclick = () => show(shown - 1);
part("next").onclick = () => show(shown + 1);
part("close").onclick = () => dialog.close();
dialog.addEventListener("close", () => onClose(shown));
dialog.addEventListener("click", (event) => {
  const { left, top, right, bottom } = dialog.getBoundingClientRect();
  const inside = left <= event.clientX && event.clientX <= right && top <= event.clientY && event.clientY <= bottom;
  if (event.target === dialog && !inside) dialog.close();
});
dialog.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move && !event.altKey) show(shown + move);
  if (event.key === "Tab") {
    event.preventDefault();
    const buttons = [...dialog.querySelectorAll("button")];
    buttons.at((buttons.indexOf(document.activeElement) + (event.shiftKey ? -1 : 1)) % buttons.length).focus();
  }
});
