// The address holds the whole search, except for a photo, which is only in this page's memory.
import { loadChosen } from "./chosen.js";
import { closeDialogs, part, say } from "./elements.js";
import { ask } from "./requests.js";
import { arrangeResults, countResults, focusResult, setResults } from "./results.js";

const TIMES = ["after", "before"];
const FIELDS = ["q", "within", ...TIMES];
const ASKED = [...FIELDS, "like", "unlike", "top_k", "every_sighting"]; // a link may have gained others on its way
const PAGE = 30;
const TYPING_PAUSE = 700; // milliseconds
const form = part("query");
const photos = new Map(); // by the id in the history's state
let about = null;
let shownSearch = null;
let notes = []; // what the page has had to change in this search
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
  history[replaces ? "replaceState" : "pushState"]({ photo }, "", `?${next}`);
  showLocation(keep);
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
  let answer = { more: true };
  for (let offset = 0; offset < count && answer.more; offset += about.max_top_k) {
    query.set("offset", offset);
    query.set("top_k", Math.min(count - offset, about.max_top_k));
    answer = await ask(`api/search?${query}`, currentPhoto() && { method: "POST", body: currentPhoto().file });
    if (turn !== latest) return;
    for (const match of answer.results) found.set(match.key, match);
  }
  const shared = { title: answer.title, understood: answer.understood ?? "" };
  const person = (match) => `${answer.revision.split("-")[0]} ${match.track ?? match.number}`; // a new index has new numbers
  setResults([...found.values()].map((match, place) => ({ ...match, ...shared, rank: place + 1, person: person(match) })));
  showOrder();
  part("more").hidden = !answer.more;
  const best = found.size === 1 ? "The best match." : `The ${found.size} best matches.`;
  const understood = answer.understood && `Understood as: ${answer.understood}.`;
  const said = [answer.nobody_fits ?? (found.size && best), understood, answer.warning, ...notes];
  say("status", said.filter(Boolean).join(" "), Boolean(answer.nobody_fits || notes.length || !found.size));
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
  if (!about) loadChosen(found.user);
  about = found;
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

async function showLocation(keep = 0, earlierNotes = []) {
  const [turn, count, scroll] = [++latest, countResults(), scrollY];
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
    if (turn === latest && hasQuery) await loadMatches(turn, Math.max(pageSize(), keep && count));
    if (turn !== latest) return;
    if (keep) focusResult(keep - 1, { preventScroll: true });
    scrollTo(0, keep ? scroll : 0);
    const size = `${about.images.toLocaleString()} ${about.footage ? "sightings" : "images"}`;
    const invitation = `Describe a person to search ${size}, or add a photo of one (up to ${about.max_upload_bytes >> 20} MiB).`;
    if (!hasQuery) say("status", [...notes, invitation].join(" "), notes.length > 0);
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
addEventListener("popstate", () => {
  if (currentSearch() !== shownSearch) showLocation();
  else if (!history.state?.dialog) closeDialogs();
});
part("options").open = !matchMedia("(max-width: 640px)").matches || ["within", ...TIMES].some((name) => parameters().has(name));
showLocation();
