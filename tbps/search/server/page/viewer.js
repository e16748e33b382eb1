// The dialog that shows one match on its whole frame, plays it, and has the other sightings of its track.
import { choose, chosenOf, refuse } from "./chosen.js";
import { notify, openDialog, part, reading, say, showVerdict } from "./elements.js";
import { ask, deliver, request, showPicture, stopPictures } from "./requests.js";

const dialog = part("viewer");
let matches = [];
let match = null;
let sighting = null; // the match itself, or another of its track
let clip = null; // the sighting's, once it has been asked for. See `ownClip`
let onClose = () => {};
let turn = 0; // what arrives for an earlier one is dropped

/** The keys of the sightings that it shows. */
export const viewerKeys = () => (dialog.open ? [...part("sightings").children].map((button) => button.dataset.key) : []);

/** Closes the viewer if it shows one of these sightings, and otherwise keeps its arrows from leading to them. */
export function dropFromViewer(keys) {
  if (!dialog.open) return;
  matches = matches.filter((other) => !keys.includes(other.key));
  if ([match.key, ...viewerKeys()].some((key) => keys.includes(key))) dialog.close();
}

/** `time` is that of the frame on the screen, and `where` its place in the file, if that is known. */
function showFacts(time, where = "") {
  const frame = sighting.track === undefined ? "" : `This frame: ${reading(time)}`;
  const file = [sighting.name, where].filter(Boolean).join(", ");
  part("span").textContent = [frame, `Seen ${sighting.when}`, file].filter(Boolean).join("\n");
}

function showSighting(shown) {
  leaveSighting();
  sighting = shown;
  const at = shown.in_span ? `&at=${encodeURIComponent(shown.in_span)}` : "";
  const own = shown === match ? `score ${match.score.toFixed(3)}` : "another sighting";
  showPicture(part("frame"), `api/images/${shown.key}?size=${shown.box ? "frame" : "large"}${at}`, shown.name);
  part("caption").textContent = `Rank ${match.rank}, ${own}, number ${shown.number}`;
  showFacts(shown.in_span ?? shown.taken, shown.in_span ? "" : shown.where);
  showChoice();
  say("viewer-status", "");
  for (const button of part("sightings").children) button.ariaPressed = button.dataset.key === shown.key;
}

/** A clip that is still being cut is cancelled, unless the user has asked to save it. */
function leaveSighting() {
  turn++;
  if (clip && !clip.isBeingSaved) clip.canceller.abort();
  clip = null;
  URL.revokeObjectURL(part("frame").querySelector("video")?.src ?? "");
}

function sightingButton(other) {
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: other.where });
  button.dataset.key = other.key;
  button.ariaPressed = other.key === sighting.key;
  button.onclick = () => showSighting(other.key === match.key ? match : other);
  showPicture(button, `api/images/${other.key}`);
  return button;
}

const isShownChosen = () => chosenOf(match)?.key === sighting.key;

function showChoice() {
  if (!match) return;
  const offer = chosenOf(match) ? "Choose this sighting instead" : "Choose";
  part("choose").textContent = isShownChosen() ? "Chosen ✓" : offer;
}

async function show(next) {
  if (!next) return;
  match = next;
  // A disabled button would lose the focus, so these only say that they lead nowhere.
  part("previous").ariaDisabled = match === matches[0];
  part("next").ariaDisabled = match === matches.at(-1);
  part("play").hidden = part("save-clip").hidden = match.track === undefined;
  showVerdict(part("verdict"), match, match.hasSentence ? "the model cannot tell whether this fits" : "");
  if (document.activeElement.closest("#sightings, #frame, [hidden]")) dialog.querySelector(".close").focus();
  stopPictures(part("sightings"));
  part("sightings").replaceChildren();
  showSighting(match);
  if (match.track === undefined) return;
  const sightings = await ask(`api/sightings/${match.key}`).catch(() => []);
  if (next === match) part("sightings").replaceChildren(...sightings.map(sightingButton));
}

/** Gives the clip's `blob`, the time of its `start`, and a file's `name` that says the camera and that time. */
async function fetchClip({ key, number, camera, time_source }, signal) {
  const response = await request(`api/clips/${key}`, { seconds: 300, signal });
  const start = response.headers.get("Clip-Start");
  const time = reading(start).replace(" ", "_").replaceAll(":", "-");
  const name = `match_${number}_${camera.replaceAll("/", "-")}_${time}${time_source === "guess" ? "_guessed" : ""}.mp4`;
  return { blob: await response.blob(), start, name };
}

/** The sighting's clip is cut once, for playing and for saving. */
function ownClip() {
  const canceller = new AbortController();
  clip ??= { key: sighting.key, canceller, file: fetchClip(sighting, canceller.signal), isBeingSaved: false };
  return clip;
}

/** Waits for a clip's file. The server is asked each time, since the person may have been erased after it was cut. */
async function fileOf(own) {
  say("viewer-status", "Cutting the clip…");
  try {
    const file = await own.file;
    await request(`api/sightings/${own.key}`);
    if (own === clip) say("viewer-status", "");
    return file;
  } catch (error) {
    if (own === clip) clip = null; // so that it can be tried again
    throw error;
  }
}

/** What the server's clock shows so many seconds after `time`. */
function later(time, seconds) {
  const withoutZone = time.slice(0, "2026-03-01T14:02:10.000".length);
  return new Date(Date.parse(`${withoutZone}Z`) + 1000 * seconds).toISOString();
}

function play({ blob, start }) {
  const mine = turn;
  const options = { src: URL.createObjectURL(blob), controls: true, muted: true, playsInline: true, autoplay: true };
  const video = Object.assign(document.createElement("video"), options);
  video.onerror = () => mine === turn && say("viewer-status", "This browser cannot play H.264. Save the clip instead.", true);
  video.ontimeupdate = () => mine === turn && showFacts(later(start, video.currentTime));
  stopPictures(part("frame"));
  part("frame").replaceChildren(video);
  showFacts(start);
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
  const mine = turn;
  try {
    const file = await fileOf(ownClip());
    if (mine === turn) play(file);
  } catch (error) {
    if (mine === turn) say("viewer-status", error.message, true);
  }
};
part("save-clip").onclick = async () => {
  const mine = turn;
  const own = ownClip();
  if (own.isBeingSaved) return;
  own.isBeingSaved = true;
  const report = (message, isError) => (mine === turn ? say("viewer-status", message, isError) : notify(message));
  await deliver(() => fileOf(own)).then(
    ({ name }) => report(`Saved as ${name}.`, false),
    (error) => report(`The clip was not saved. ${error.message}`, true),
  );
  own.isBeingSaved = false;
};
part("choose").onclick = () => {
  const score = sighting === match ? match.score : null; // the search has scored only the match itself
  choose({ ...match, ...sighting, score }, !isShownChosen());
};
for (const kind of ["like", "unlike"]) {
  part(kind).onclick = () => {
    onClose = () => {};
    if (kind === "unlike") refuse(match, sighting.key);
    dispatchEvent(new CustomEvent("example", { detail: { kind, key: sighting.key, rank: match.rank } }));
  };
}
part("previous").onclick = () => move(-1);
part("next").onclick = () => move(1);
addEventListener("chosen", showChoice);
dialog.addEventListener("close", () => {
  if (dialog.open) return; // again already
  leaveSighting();
  stopPictures(dialog);
  for (const id of ["frame", "caption", "verdict", "span", "sightings"]) part(id).replaceChildren();
  onClose(match);
});
dialog.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by && !event.altKey && event.target.tagName !== "VIDEO") move(by);
});
