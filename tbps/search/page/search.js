// Queries and file names reach the page through textContent and value alone, so they stay text.
const form = document.querySelector("header form");
const statusLine = document.querySelector("#status");
const list = document.querySelector("#results");
const dialog = document.querySelector("dialog");
let matches = [];
let enlarged = 0;
let latest = 0;

function say(message, isError = false) {
  statusLine.textContent = message;
  statusLine.classList.toggle("error", isError);
}

async function ask(url) {
  const response = await fetch(url).catch(() => {
    throw new Error("The server does not answer. Is `tbps serve` still running?");
  });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `The search failed (${response.status}).`);
  return body;
}

function enlarge(place) {
  if (!matches[place]) return;
  enlarged = place;
  const { url, name, score } = matches[place];
  Object.assign(dialog.querySelector("img"), { src: `${url}?size=large`, alt: name });
  dialog.querySelector("p").textContent = `${place + 1}. ${name} (${score.toFixed(3)})`;
  if (!dialog.open) dialog.showModal();
}

function card(match, place) {
  const item = document.querySelector("template").content.cloneNode(true);
  item.querySelector("img").src = match.url;
  item.querySelector(".score").textContent = `${place + 1}. ${match.score.toFixed(3)}`;
  item.querySelector(".name").textContent = match.name;
  item.querySelector("button").addEventListener("click", () => enlarge(place));
  return item;
}

async function showLocation() {
  const parameters = new URLSearchParams(location.search);
  const query = (form.q.value = parameters.get("q") ?? "");
  const turn = ++latest;
  list.replaceChildren();
  try {
    if (query.trim()) say("Searching…");
    const answer = await ask(query.trim() ? `/api/search?${parameters}` : "/api/index");
    if (turn !== latest) return;
    if (!answer.results) return say(`Describe a person to search ${answer.images.toLocaleString()} images.`);
    matches = answer.results;
    list.replaceChildren(...matches.map(card));
    say(matches.length ? `The ${matches.length} best matches. ${answer.warning ?? ""}` : "The index has no images.");
  } catch (error) {
    if (turn === latest) say(error.message, true);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const url = new URL(location);
  url.searchParams.set("q", form.q.value);
  history.pushState(null, "", url);
  showLocation();
});
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
dialog.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move) enlarge(enlarged + move);
});
addEventListener("popstate", showLocation);
showLocation();
