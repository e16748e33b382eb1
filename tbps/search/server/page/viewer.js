// The dialog that shows one match on its whole frame, plays it, and has the other sightings of its track.
import { choose, isChosen } from "./chosen.js";
import { openDialog, part, reading, say } from "./elements.js";
import { ask, download, request, showPicture, stopPictures } from "./requests.js";

const dialog = part("viewer");
let matches = [];
let match = null;
let sighting = null; // the match itself, or another of its track
let clip = null; // a promise of its address in memory
let onClose = () => {};
let turn = 0; // what arrives for an earlier one is dropped

function showSighting(shown) {
  [sighting, turn] = [shown, turn + 1];
  const at = shown.in_span ? `&at=${encodeURIComponent(shown.in_span)}` : "";
  const own = shown === match ? `score ${match.score.toFixed(3)}` : "another sighting";
  showPicture(part("frame"), `api/images/${shown.key}?size=${shown.box ? "frame" : "large"}${at}`, shown.name);
  part("caption").textContent = `Rank ${match.rank}, ${own}, number ${shown.number}`;
  const frame = shown.track === undefined ? "" : `This frame: ${reading(shown.in_span ?? shown.taken)}`;
  const file = [shown.name, shown.in_span ? "" : shown.where].filter(Boolean).join(", ");
  part("span").textContent = [frame, `Seen ${shown.when}`, file].filter(Boolean).join("\n");
  say("viewer-status", "");
  for (const button of part("sightings").children) button.ariaPressed = button.dataset.key === shown.key;
}

function sightingButton(other) {
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: other.where });
  button.dataset.key = other.key;
  button.ariaPressed = other.key === sighting.key;
  button.onclick = () => showSighting(other.key === match.key ? match : other);
  showPicture(button, `api/images/${other.key}`);
  return button;
}

function showChoice() {
  if (match) part("choose").textContent = isChosen(match) ? "Chosen ✓" : "Choose";
}

function dropClip() {
  clip?.then(URL.revokeObjectURL, () => {});
  clip = null;
}

async function show(next) {
  if (!next) return;
  match = next;
  dropClip();
  // A disabled button would lose the focus, so these only say that they lead nowhere.
  part("previous").ariaDisabled = match === matches[0];
  part("next").ariaDisabled = match === matches.at(-1);
  part("play").hidden = part("save-clip").hidden = match.track === undefined;
  part("verdict").textContent = match.misfit;
  if (document.activeElement.closest("#sightings, #frame, [hidden]")) dialog.querySelector(".close").focus();
  stopPictures(part("sightings"));
  part("sightings").replaceChildren();
  showSighting(match);
  showChoice();
  if (match.track === undefined) return;
  const sightings = await ask(`api/sightings/${match.key}`).catch(() => []);
  if (next === match) part("sightings").replaceChildren(...sightings.map(sightingButton));
}

/** The clip's address, or nothing if it cannot be had. */
async function cutClip() {
  const mine = turn;
  say("viewer-status", "Cutting the clip…");
  clip ??= request(`api/clips/${match.key}`, { seconds: 300 }).then(async (answer) => URL.createObjectURL(await answer.blob()));
  const own = clip;
  try {
    const url = await own;
    if (mine === turn) say("viewer-status", "");
    return own === clip ? url : undefined;
  } catch (error) {
    if (own === clip) clip = null;
    if (mine === turn) say("viewer-status", error.message, true);
  }
}

function move(by) {
  show(matches[matches.indexOf(match) + by]);
}

/** `closed` is called with the match that was seen last. */
export function openViewer(all, first, closed) {
  [matches, onClose] = [all, closed];
  show(first);
  openDialog(dialog);
}

part("play").onclick = async () => {
  const [mine, src] = [turn, await cutClip()];
  if (!src || mine !== turn) return;
  const video = Object.assign(document.createElement("video"), { src, controls: true, muted: true, playsInline: true, autoplay: true });
  video.onerror = () => mine === turn && say("viewer-status", "This browser cannot play H.264. Save the clip instead.", true);
  stopPictures(part("frame"));
  part("frame").replaceChildren(video);
};
part("save-clip").onclick = async () => {
  const [name, url] = [`match_${match.number}.mp4`, await cutClip()];
  if (url) download(url, name);
};
part("choose").onclick = () => choose(match, !isChosen(match));
for (const kind of ["like", "unlike"]) {
  part(kind).onclick = () => {
    onClose = () => {};
    if (kind === "unlike") choose(match, false);
    dispatchEvent(new CustomEvent("example", { detail: { kind, key: sighting.key, rank: match.rank } }));
  };
}
part("previous").onclick = () => move(-1);
part("next").onclick = () => move(1);
addEventListener("chosen", showChoice);
dialog.addEventListener("close", () => {
  if (dialog.open) return; // again already
  turn++;
  dropClip();
  stopPictures(dialog);
  part("frame").replaceChildren();
  onClose(match);
});
dialog.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by && !event.altKey && event.target.tagName !== "VIDEO") move(by);
});
