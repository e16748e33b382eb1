// Queries and file names reach the page through textContent and value alone, so they stay text.
// The address holds the whole search, except for a photo, which is only in this page's memory.
import { ask, request, showPicture, stopPictures } from "./requests.js";
import { closeViewer, openViewer } from "./viewer.js";

const FIELDS = ["q", "within", "after", "before"];
const ASKED = [...FIELDS, "like", "unlike", "top_k", "every_sighting"]; // a link may have gained others on its way
const PAGE = 30;
const form = document.querySelector("header form");
const part = (id) => document.getElementById(id);
const list = part("results");
const photos = new Map(); // by the id in the history's state
const chosen = new Map(); // by key: the track, the score, the rank and the judgement, and the title of the search that found it
let about = null;
let matches = [];
let offset = 0;
let revision = null; // of the index, when the first page was found
let latest = 0;

const parameters = () => new URLSearchParams(location.search);
const currentPhoto = () => photos.get(history.state?.photo);

function say(message, isError = false) {
  part("status").textContent = message;
  part("status").classList.toggle("error", isError);
}

/** Searches for what the form holds now. `change` may alter the examples, and `photo` is the id of one to use. */
function go(change = () => {}, photo = history.state?.photo) {
  const next = parameters();
  for (const name of FIELDS) form[name].value ? next.set(name, form[name].value) : next.delete(name);
  change(next);
  const isSame = `${next}` === `${parameters()}` && photo === history.state?.photo;
  history[isSame ? "replaceState" : "pushState"]({ photo }, "", `?${next}`);
  showLocation();
}

function addExample(kind, key) {
  go((next) => {
    for (const either of ["like", "unlike"]) next.delete(either, key);
    next.append(kind, key);
  });
  form.q.focus({ preventScroll: kind === "unlike" });
}

function addPhoto(file) {
  if (!file) return;
  const limit = about?.max_upload_bytes ?? Infinity;
  if (file.size > limit) return say(`That photo is larger than the limit of ${limit >> 20} MiB. Crop or shrink it.`, true);
  const id = `${Date.now()} ${photos.size}`;
  photos.set(id, { file, url: URL.createObjectURL(file) });
  go(undefined, id);
}

function chip(label, url, remove) {
  const item = document.createElement("li");
  const picture = document.createElement("span");
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: `${label} ✕` });
  button.ariaLabel = `Remove the example: ${label}`;
  button.onclick = () => {
    remove();
    form.q.focus();
  };
  picture.append(Object.assign(new Image(), { alt: "", src: url }));
  picture.firstChild.onerror = () => picture.remove();
  item.append(picture, button);
  return item;
}

function showExamples() {
  const chips = currentPhoto() ? [chip("Like your photo", currentPhoto().url, () => go(undefined, null))] : [];
  for (const [kind, label] of [["like", "Like this"], ["unlike", "Not this"]]) {
    for (const key of parameters().getAll(kind)) {
      chips.push(chip(label, `/api/images/${key}`, () => go((next) => next.delete(kind, key))));
    }
  }
  part("examples").replaceChildren(...chips);
}

function showChosen() {
  part("saving").hidden = !chosen.size;
  part("saving").querySelector("span").textContent = `${chosen.size} chosen`;
}

function card(match, place, { title, understood }) {
  const item = part("card").content.cloneNode(true);
  const inside = (selector) => item.querySelector(selector);
  showPicture(inside(".picture"), match.url);
  inside(".rank").textContent = `Rank ${place + 1}`;
  inside(".score").textContent = `score ${match.score.toFixed(3)}`;
  inside(".misfit").textContent = match.misfit;
  inside(".name").textContent = inside(".name").title = match.name;
  inside(".when").textContent = match.box ? match.when : "";
  inside(".open").onclick = () => openViewer(matches, place, (last) => list.children[last]?.querySelector("button").focus());
  inside(".like").onclick = () => addExample("like", match.key);
  inside(".unlike").onclick = () => {
    for (const [key, one] of chosen) if (key === match.key || (one.track ?? NaN) === match.track) chosen.delete(key);
    showChosen();
    addExample("unlike", match.key);
  };
  inside("input").checked = chosen.has(match.key);
  inside("input").onchange = (event) => {
    const judgement = { fits: match.fits, misfits: match.misfits, understood: understood ?? "" };
    if (event.target.checked) chosen.set(match.key, { track: match.track, score: match.score, rank: place + 1, title, judgement });
    else chosen.delete(match.key);
    showChosen();
  };
  return item;
}

async function loadMatches(turn) {
  const asked = new URLSearchParams([...parameters()].filter(([name]) => ASKED.includes(name)));
  const size = Math.floor(Number(asked.get("top_k")));
  asked.set("top_k", size >= 1 ? Math.min(size, about.max_top_k) : PAGE);
  asked.set("offset", offset);
  say("Searching…");
  const answer = await ask(`/api/search?${asked}`, currentPhoto() && { method: "POST", body: currentPhoto().file });
  if (turn !== latest) return;
  if (offset && answer.revision !== revision) {
    part("more").hidden = true;
    say("The index has changed since this search, so these ranks no longer hold. Search again.", true);
    return part("status").scrollIntoView();
  }
  [offset, revision] = [offset + answer.results.length, answer.revision];
  for (const match of answer.results) list.append(card(match, matches.push(match) - 1, answer));
  part("more").hidden = !answer.more;
  const count = matches.length === 1 ? "The best match." : `The ${matches.length} best matches.`;
  const understood = answer.understood && `Understood as: ${answer.understood}.`;
  say([answer.nobody_fits ?? (matches.length && count), understood, answer.warning].filter(Boolean).join(" "), Boolean(answer.nobody_fits));
}

function showFilters() {
  const within = parameters().get("within") ?? "";
  const folders = new Set(["", ...(about?.folders ?? []), within]);
  form.within.replaceChildren(...[...folders].map((name) => new Option(name || "All", name, false, name === within)));
}

/** A time field takes only a date with a time, and no zone. An address may hold any form that the server reads. */
function fill(field, value) {
  field.value = value;
  const time = new Date(value.length === 10 ? `${value}T00:00` : value);
  if (field.type === "datetime-local" && !field.value && !isNaN(time)) field.valueAsNumber = time - time.getTimezoneOffset() * 60_000;
}

async function showLocation() {
  const turn = ++latest;
  closeViewer();
  showFilters();
  for (const name of FIELDS) fill(form[name], parameters().get(name) ?? "");
  showExamples();
  stopPictures(list);
  list.replaceChildren();
  [matches, offset, part("more").hidden] = [[], 0, true];
  const hasQuery = form.q.value.trim() || parameters().has("like") || currentPhoto();
  try {
    if (hasQuery) say("Searching…");
    about = await ask("/api/index");
    if (turn !== latest) return;
    showFilters();
    if (hasQuery) return await loadMatches(turn);
    const size = `${about.images.toLocaleString()} ${about.footage ? "sightings" : "images"}`;
    say(`Describe a person to search ${size}, or drop a photo of one (up to ${about.max_upload_bytes >> 20} MiB).`);
  } catch (error) {
    if (turn === latest) say(error.message, true);
  }
}

async function save(button) {
  const body = JSON.stringify({
    matches: [...chosen].map(([key, one]) => [key, one.score, one.rank, one.title]),
    judgements: Object.fromEntries([...chosen].map(([key, one]) => [key, one.judgement])),
  });
  const response = await request(`/api/save/${button.dataset.form}`, { method: "POST", body });
  const [file, leftOut] = [await response.blob(), Number(response.headers.get("Left-Out"))];
  if (leftOut) part("saving").querySelector("span").textContent = `Saved, except for ${leftOut} that the index no longer has.`;
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: button.dataset.file }).click();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  go();
});
form.within.onchange = () => go();
part("add-photo").onclick = () => part("photo").click();
part("photo").onchange = (event) => {
  addPhoto(event.target.files[0]);
  event.target.value = "";
};
part("more").onclick = async () => {
  const [turn, first] = [++latest, matches.length];
  await loadMatches(turn).catch((error) => turn === latest && say(error.message, true));
  if (turn === latest) list.children[first]?.querySelector("button").focus();
};
part("clear").onclick = () => {
  chosen.clear();
  for (const box of list.querySelectorAll("input")) box.checked = false;
  showChosen();
  form.q.focus({ preventScroll: true });
};
for (const button of document.querySelectorAll("[data-form]")) {
  button.onclick = () => save(button).catch((error) => (part("saving").querySelector("span").textContent = error.message));
}
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addPhoto(event.dataTransfer.files[0]);
});
addEventListener("popstate", () => {
  showLocation();
  form.q.focus();
});
showLocation();
