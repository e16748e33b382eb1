// The matches as cards, in the order that the user has asked for.
import { choose, isChosen } from "./chosen.js";
import { fromTemplate, part, reading } from "./elements.js";
import { showPicture, stopPictures } from "./requests.js";
import { openViewer } from "./viewer.js";

const list = part("results");
const cards = new Map(); // by match, best first
let shown = []; // the matches in the page's order

const firstSeen = (match) => match.seen_from ?? match.taken;
const byTime = (one, other) => Date.parse(firstSeen(one)) - Date.parse(firstSeen(other));

export const countResults = () => cards.size;

/** Takes the matches, best first. The pictures of those that were there before are not loaded again. */
export function setResults(matches) {
  const pictures = new Map([...cards].map(([match, item]) => [match.key, item.querySelector(".picture")]));
  cards.clear();
  for (const match of matches) cards.set(match, card(match, pictures.get(match.key)));
  stopPictures(list);
}

/** Only one card takes the Tab key, so that what follows the list is near. */
function makeCurrent(item) {
  for (const control of list.querySelectorAll("button, input")) control.tabIndex = item.contains(control) ? 0 : -1;
}

export function focusResult(place, options) {
  [...cards.values()][Math.min(place, cards.size - 1)]?.querySelector("button").focus(options);
}

function card(match, picture) {
  const item = fromTemplate("card");
  const inside = (selector) => item.querySelector(selector);
  if (picture) inside(".picture").replaceWith(picture);
  else showPicture(inside(".picture"), `api/images/${match.key}`);
  inside(".rank").textContent = match.rank;
  inside(".name").textContent = match.box ? match.camera : match.name.split("/").at(-1);
  inside(".when").textContent = match.box || match.time_source !== "guess" ? reading(firstSeen(match)) : "";
  inside(".misfit").textContent = match.misfit;
  inside(".open").title = `${match.name}, score ${match.score.toFixed(3)}`;
  inside(".open").onclick = () => openViewer(shown, match, (last) => cards.get(last)?.querySelector("button").focus());
  inside("input").ariaLabel = `Choose rank ${match.rank}`;
  inside("input").checked = isChosen(match);
  inside("input").onchange = (event) => choose(match, event.target.checked);
  item.addEventListener("focusin", () => makeCurrent(item));
  return item;
}

function visits(matches) {
  if (matches.length === 1) return cards.get(matches[0]);
  const item = fromTemplate("visits");
  item.querySelector("p").textContent = `Likely one person, seen ${matches.length} times`;
  item.querySelector("ol").append(...matches.map((match) => cards.get(match)));
  return item;
}

/** `order` is "score", "time", or "" for likely visits together. */
export function arrangeResults(order) {
  const groups = new Map();
  for (const match of order === "time" ? [...cards.keys()].sort(byTime) : cards.keys()) {
    const leader = (order ? null : match.likely_same_as) ?? match.number;
    groups.set(leader, [...(groups.get(leader) ?? []), match].sort(byTime));
  }
  shown = [...groups.values()].flat();
  list.replaceChildren(...[...groups.values()].map(visits));
  if (shown.length) makeCurrent(cards.get(shown[0]));
}

list.addEventListener("keydown", (event) => {
  const items = [...list.querySelectorAll(".card")];
  const current = event.target.closest(".card");
  const { left, top } = current.getBoundingClientRect();
  const distance = (item) => Math.hypot(item.getBoundingClientRect().left - left, item.getBoundingClientRect().top - top);
  const nearest = (side) =>
    items.filter((item) => side * (item.getBoundingClientRect().top - top) > 100).sort((a, b) => distance(a) - distance(b))[0];
  const place = items.indexOf(current);
  const next = { ArrowLeft: items[place - 1], ArrowRight: items[place + 1], ArrowUp: nearest(-1), ArrowDown: nearest(1) }[event.key];
  if (!next || event.altKey) return;
  event.preventDefault();
  next.querySelector("button").focus();
});
addEventListener("chosen", () => cards.forEach((item, match) => (item.querySelector("input").checked = isChosen(match))));
