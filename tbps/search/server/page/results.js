// The matches as cards, in the order that the user has asked for.
import { choose, chosenOf } from "./chosen.js";
import { fromTemplate, part, reading, showVerdict } from "./elements.js";
import { showPicture, stopPictures } from "./requests.js";
import { openViewer } from "./viewer.js";

const list = part("results");
const cards = new Map(); // by match, best first
let shown = []; // the matches in the page's order

const firstSeen = (match) => match.seen_from ?? match.taken;
const byTime = (one, other) => Date.parse(firstSeen(one)) - Date.parse(firstSeen(other));
const leaderOf = (match) => match.likely_same_as ?? match.number;

export const countResults = () => cards.size;
export const resultKeys = () => shown.map((match) => match.key);

/** The day, and below it the time or the track's span. A crop's time is left out if it is only a guess. */
function when(match) {
  const isGuess = match.time_source === "guess";
  if (isGuess && !match.box) return "";
  const [day, start] = reading(firstSeen(match)).split(" ");
  const end = match.seen_to ? ` to ${reading(match.seen_to).replace(`${day} `, "")}` : "";
  return `${day}${isGuess ? " (a guess)" : ""}\n${start}${end}`;
}

/** Takes the matches, best first. The pictures of those that were there before are not loaded again. */
export function setResults(matches) {
  const pictures = new Map([...cards].map(([match, item]) => [match.key, item.querySelector(".picture")]));
  cards.clear();
  for (const match of matches) cards.set(match, card(match, pictures.get(match.key)));
  stopPictures(list);
}

/** Drops the matches that have these keys, and counts them. The others keep their ranks. */
export function dropResults(keys, order) {
  const gone = shown.filter((match) => keys.includes(match.key));
  for (const match of gone) cards.delete(match);
  const focused = document.activeElement;
  arrangeResults(order);
  focused.focus({ preventScroll: true }); // a card loses the focus when it is moved
  return gone.length;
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
  inside(".camera").textContent = match.box ? match.camera : "";
  inside(".name").textContent = match.box ? match.name.split("/").at(-1) : match.name;
  inside(".when").textContent = when(match);
  showVerdict(inside(".verdict"), match);
  inside(".open").title = `${match.name}, score ${match.score.toFixed(3)}`;
  inside(".open").onclick = () => openViewer(shown, match, (last) => cards.get(last)?.querySelector("button").focus());
  inside("input").ariaLabel = `Choose rank ${match.rank}`;
  inside("input").checked = Boolean(chosenOf(match));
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

/** Where likely visits do not lie together, each gets a mark that names the group by its best rank. */
function markVisits(groups, isWanted) {
  for (const group of groups) {
    const rank = Math.min(...group.map((match) => match.rank));
    group.forEach((match, place) => {
      const mark = `Likely visit ${place + 1} of ${group.length} by the person of rank ${rank}`;
      cards.get(match).querySelector(".visit").textContent = isWanted && group.length > 1 ? mark : "";
    });
  }
}

/** `order` is "score", "time", or "" for likely visits together. */
export function arrangeResults(order) {
  const matches = [...cards.keys()];
  const groups = [...Map.groupBy(matches, leaderOf).values()].map((group) => group.sort(byTime));
  markVisits(groups, order !== "");
  if (order === "time") matches.sort(byTime);
  const blocks = order ? matches.map((match) => [match]) : groups;
  shown = blocks.flat();
  list.replaceChildren(...blocks.map(visits));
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
addEventListener("chosen", () => {
  for (const [match, item] of cards) item.querySelector("input").checked = Boolean(chosenOf(match));
});
