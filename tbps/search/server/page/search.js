// The address holds the whole search, except for a photo, which is only in this page's memory.
import { chosenKeys, dropChosen, followRefusals, loadChosen } from "./chosen.js";
import { closeDialogs, counted, notify, part, remember, say, span } from "./elements.js";
import { ask, speakFor } from "./requests.js";
import { arrangeResults, countResults, dropResults, focusResult, resultKeys, setResults } from "./results.js";
import { dropFromViewer, viewerKeys } from "./viewer.js";

const TIMES = ["after", "before"];
const FIELDS = ["q", "within", ...TIMES];
const ASKED = [...FIELDS, "like", "unlike", "top_k", "every_sighting"]; // a link may have gained others on its way
const PAGE = 30;
const TYPING_PAUSE = 700; // milliseconds
const POLLING_PAUSE = 2000;
const form = part("query");
const photos = new Map(); // by the id in the history's state
let about = null;
let shownSearch = null;
let notes = []; // what the page has had to change in this search
let refused = []; // the keys that it has as "Not this"
let checked = {}; // the `keys` that were last looked up, and the index's `revision` at the time
let latest = 0;
let typing = 0;

const parameters = () => new URLSearchParams(location.search);
const asked = () => new URLSearchParams([...parameters()].filter(([name]) => ASKED.includes(name)));
const currentPhoto = () => photos.get(history.state?.photo);
const currentSearch = () => `${asked()} ${history.state?.photo ?? ""}`;
const pageSize = () => Math.min(Math.max(parseInt(parameters().get("top_k")) || PAGE, 1), about.max_top_k);
const halfTyped = () => TIMES.map((name) => form[name]).find((field) => !field.validity.valid);

/** Searches for what the form holds. `change` may alter the address, and `keep` is the rank to stay at. */
function go({ change = () => {}, photo = history.state?.photo, keep = 0 } = {}) {
  clearTimeout(typing);
  if (halfTyped()) {
    closeDialogs();
    part("options").open = true;
    halfTyped().focus();
    return say("status", "Finish that date and time, or clear it. Nothing was searched.", true);
  }
  const next = parameters();
  for (const name of FIELDS) form[name].value ? next.set(name, form[name].value) : next.delete(name);
  change(next);
  const replaces = history.state?.dialog || (`${next}` === `${parameters()}` && photo === history.state?.photo);
  const place = keep ? { count: countResults(), scroll: scrollY } : {};
  history[replaces ? "replaceState" : "pushState"]({ photo, ...place }, "", `?${next}`);
  showLocation(keep);
  // The control that was used may be gone now, as a removed chip is.
  const isFocusLost = document.activeElement === document.body || !document.activeElement.checkVisibility();
  if (isFocusLost) (part("examples").querySelector("li:last-child button") ?? form.q).focus({ preventScroll: true });
}

function addPhoto(file) {
  if (!file) return;
  const limit = about?.max_upload_bytes ?? Infinity;
  if (file.size > limit) return say("status", `That photo is larger than the limit of ${limit >> 20} MiB. Crop or shrink it.`, true);
  const id = `${Date.now()} ${photos.size}`;
  photos.set(id, { file, url: URL.createObjectURL(file) });
  go({ photo: id });
}

function chip(label, url, without) {
  const item = document.createElement("li");
  const picture = Object.assign(new Image(), { alt: "", src: url, onerror: () => picture.remove() });
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: `${label} ✕` });
  button.ariaLabel = `Remove the example: ${label}`;
  button.onclick = () => go(without);
  item.append(picture, button);
  return item;
}

function showExamples() {
  const chips = currentPhoto() ? [chip("Like your photo", currentPhoto().url, { photo: null })] : [];
  for (const [kind, label] of [["like", "Like this"], ["unlike", "Not this"]]) {
    for (const key of parameters().getAll(kind)) {
      chips.push(chip(label, `api/images/${key}`, { change: (next) => next.delete(kind, key) }));
    }
  }
  part("examples").replaceChildren(...chips);
  part("weights").hidden = !(parameters().get("q")?.trim() && (parameters().has("like") || currentPhoto()));
}

/** Asks for all of them from the first on, since the index may have changed, and their ranks with it. */
async function loadMatches(turn, count) {
  const [query, found] = [asked(), new Map()];
  const photo = currentPhoto()?.file;
  if (photo) query.set("photo_name", photo.name);
  let answer = { more: true };
  for (let offset = 0; offset < count && answer.more; offset += about.max_top_k) {
    query.set("offset", offset);
    query.set("top_k", Math.min(count - offset, about.max_top_k));
    answer = await ask(`api/search?${query}`, { body: photo });
    if (turn !== latest) return;
    for (const match of answer.results) found.set(match.key, match);
  }
  const shared = { title: answer.title, revision: answer.revision, hasSentence: Boolean(answer.query.trim()) };
  const person = (match) => `${answer.revision.split("-")[0]} ${match.track ?? match.number}`; // a new index has new numbers
  setResults([...found.values()].map((match, place) => ({ ...match, ...shared, rank: place + 1, person: person(match) })));
  showOrder();
  part("more").hidden = !answer.more;
  const best = found.size === 1 ? "The best match." : `The ${found.size} best matches.`;
  const understood = answer.understood && `Understood as: ${answer.understood}.`;
  showStatus([
    span("error", answer.nobody_fits),
    span("", found.size && !answer.nobody_fits ? best : ""),
    span("", understood),
    span(found.size ? "warning" : "error", answer.warning),
  ]);
}

/** Shows those of the spans that say something, and then the `notes`. */
function showStatus(spans) {
  const said = [...spans, ...notes.map((note) => span("warning", note))].filter((one) => one.textContent);
  say("status", "");
  part("status").append(...said.flatMap((one) => [one, " "]));
}

/** A time field shows the server's clock. An address may hold a time in any zone and form that the server reads. */
async function clockReading(time) {
  return time && (await ask(`api/clock?time=${encodeURIComponent(time)}`)).time.slice(0, 19);
}

function showCameras() {
  const within = parameters().get("within") ?? "";
  const folders = new Set(["", ...(about?.folders ?? []), within]);
  form.within.replaceChildren(...[...folders].map((name) => new Option(name || "All", name, false, name === within)));
}

function showOrder() {
  form.order.value = ["score", "time"].includes(parameters().get("order")) ? parameters().get("order") : "";
  arrangeResults(form.order.value);
}

async function showAbout(turn) {
  const [found, ...times] = await Promise.all([ask("api/index"), ...TIMES.map((name) => clockReading(parameters().get(name) ?? ""))]);
  if (turn !== latest) return;
  if (!about) {
    speakFor(found.user);
    loadChosen(found.user);
    keepCheckingIndex();
  }
  about = found;
  if (followRefusals(refused, parameters().getAll("unlike"))) {
    notes.push('That match has left your list. It comes back if you remove its "Not this".');
  }
  refused = parameters().getAll("unlike");
  showCameras();
  TIMES.forEach((name, place) => {
    const isSame = times[place] === form[name].value || times[place] === `${form[name].value}:00`;
    if (!isSame) form[name].value = times[place]; // or the user's typing would be disturbed
  });
  for (const zone of document.querySelectorAll(".zone")) zone.textContent = `(${about.zone})`;
  part("account").hidden = !about.user;
  part("account").querySelector("span").textContent = about.user;
}

function dropExample(key) {
  const next = parameters();
  for (const kind of ["like", "unlike"]) next.delete(kind, key);
  history.replaceState(history.state, "", `?${next}`);
}

/** Takes whatever the index no longer has off the page. The server also refuses this once the user is another. */
async function checkIndex() {
  const examples = countResults() ? [...parameters().getAll("like"), ...refused] : []; // a failed search's may be no keys
  const keys = [...new Set([...resultKeys(), ...viewerKeys(), ...chosenKeys(), ...examples])];
  const since = `${keys}` === `${checked.keys}` ? checked.revision : "";
  const { revision, gone } = await ask(`api/gone?${new URLSearchParams({ since })}`, { json: keys });
  checked = { keys, revision };
  if (!gone.length) return;
  dropFromViewer(gone);
  for (const picture of part("examples").querySelectorAll("img")) {
    if (gone.some((key) => picture.src.endsWith(`/${key}`))) picture.remove();
  }
  const places = { "the results": dropResults(gone, form.order.value), "your list": dropChosen(gone) };
  const losses = Object.entries(places).filter(([, count]) => count);
  const said = losses.map(([place, count]) => `${counted(count)} left ${place}.`);
  notify(["Something that this page showed is no longer in the index.", ...said].join(" "));
}

function keepCheckingIndex() {
  const check = () => checkIndex().catch(() => {}); // the user's next request says what is wrong
  const poll = () => check().then(() => setTimeout(poll, POLLING_PAUSE));
  document.addEventListener("visibilitychange", () => document.hidden || check()); // a hidden tab's timers are slow
  poll();
}

/** Takes what only the server needed out of the address, and gives the notes that follow from it. */
function arrive() {
  const next = parameters();
  const wasSaving = next.get("ended") === "saving";
  if (next.has("token") || next.has("ended")) {
    next.delete("token");
    next.delete("ended");
    history.replaceState(history.state, "", `?${next}`);
  }
  return wasSaving ? ["Your session ended before the file was saved. Your list is kept, so save it again."] : [];
}

async function showLocation(keep = 0, earlierNotes = []) {
  const turn = ++latest;
  const { count = 0, scroll = 0 } = history.state ?? {};
  notes = earlierNotes;
  if (!currentPhoto() && (history.state?.photo || (turn === 1 && sessionStorage.getItem("photo at") === location.href))) {
    notes.push("Your photo is not kept across a reload. Add it again.");
    history.replaceState({}, "");
  }
  sessionStorage.setItem("photo at", currentPhoto() ? location.href : ""); // a login loses the history's state
  shownSearch = currentSearch();
  closeDialogs();
  part("results").style.minHeight = keep ? `${part("results").offsetHeight}px` : "";
  setResults([]);
  showOrder();
  showCameras();
  showExamples();
  form.q.value = parameters().get("q") ?? "";
  part("more").hidden = true;
  part("more-status").textContent = "";
  const hasQuery = form.q.value.trim() || parameters().has("like") || currentPhoto();
  try {
    if (hasQuery) say("status", "Searching…");
    await showAbout(turn);
    if (turn === latest && hasQuery) await loadMatches(turn, Math.max(pageSize(), count));
    if (turn !== latest) return;
    if (keep) focusResult(keep - 1, { preventScroll: true });
    scrollTo(0, scroll);
    const size = `${about.images.toLocaleString()} ${about.footage ? "sightings" : "images"}`;
    const invitation = `Describe a person to search ${size}, or add a photo of one (up to ${about.max_upload_bytes >> 20} MiB).`;
    if (!hasQuery) showStatus([span("", `${invitation} A minus rules a thing out, as in -backpack.`)]);
  } catch (error) {
    if (turn !== latest) return;
    if (!error.gone) return say("status", error.message, true), scrollTo(0, 0);
    dropExample(error.gone);
    showLocation(0, ["An example is no longer in the index, so it was dropped."]);
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  go();
};
form.noValidate = true; // `go` explains a half-typed time
form.within.onchange = () => go();
for (const name of TIMES) {
  form[name].oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => halfTyped() || go(), TYPING_PAUSE);
  };
  form[name].onblur = () => halfTyped() && say("status", "A date and time is not finished, so the matches do not follow it yet.", true);
}
form.order.onchange = () => {
  const next = parameters();
  form.order.value ? next.set("order", form.order.value) : next.delete("order");
  history.replaceState(history.state, "", `?${next}`);
  showOrder();
};
part("weights").querySelector("button").onclick = () => go({ change: (next) => next.delete("q") });
part("add-photo").onclick = () => part("photo").click();
part("photo").onchange = (event) => {
  addPhoto(event.target.files[0]);
  event.target.value = "";
};
part("more").onclick = async () => {
  const [turn, first] = [++latest, countResults()];
  part("more-status").textContent = "";
  remember({ count: first + pageSize() });
  await loadMatches(turn, first + pageSize()).then(
    () => turn === latest && focusResult(first),
    (error) => turn === latest && (part("more-status").textContent = error.message),
  );
};
addEventListener("example", ({ detail: { kind, key, rank } }) => {
  function change(next) {
    for (const either of ["like", "unlike"]) next.delete(either, key);
    next.append(kind, key);
  }
  go({ change, keep: kind === "unlike" ? rank : 0 });
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addPhoto(event.dataTransfer.files[0]);
});
history.scrollRestoration = "manual"; // the browser would do it before the matches are there
addEventListener("scrollend", () => history.state?.dialog || remember({ scroll: scrollY }));
addEventListener("popstate", () => {
  if (currentSearch() !== shownSearch) showLocation();
  else if (!history.state?.dialog) closeDialogs();
});
part("options").open = !matchMedia("(max-width: 640px)").matches || ["within", ...TIMES].some((name) => parameters().has(name));
showLocation(0, arrive());
