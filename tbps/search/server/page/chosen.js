// The list of chosen matches. It is kept in the tab's storage, which outlives a reload and ends with the tab.
import { counted, fromTemplate, openDialog, part, say } from "./elements.js";
import { deliver, isLeaving, request, showPicture } from "./requests.js";

const list = part("chosen").querySelector("ul");
let storageKey = "";
// By the match's `person`, so that a track is in it once. An entry is a match, which may also have:
//   isSaved    whether it is in a file that has been saved
//   refusedAs  the key of the sighting of which the user has said "Not this"
//   isAside    whether that still holds, which keeps it off the list
let entries = new Map();

const listed = () => [...entries.values()].filter((entry) => !entry.isAside);
const hasUnsaved = () => listed().some((entry) => !entry.isSaved);

export const chosenKeys = () => [...entries.values()].map((entry) => entry.key);

/** The sighting of this match's track that is on the list, if any is. */
export function chosenOf(match) {
  const entry = entries.get(match.person);
  return entry?.isAside ? undefined : entry;
}

export function loadChosen(user) {
  storageKey = `chosen at ${location.pathname} by ${user}`;
  entries = new Map(JSON.parse(sessionStorage.getItem(storageKey)));
  changed();
}

export function choose(match, isWanted) {
  if (isWanted) entries.set(match.person, { ...match });
  else entries.delete(match.person);
  changed();
}

export function refuse(match, key) {
  if (entries.has(match.person)) entries.get(match.person).refusedAs = key;
}

/** Takes the keys that the last search and this one have as "Not this". Tells whether a match has left the list. */
export function followRefusals(before, now) {
  const count = listed().length;
  for (const entry of entries.values()) {
    if (now.includes(entry.refusedAs)) entry.isAside = true;
    else if (before.includes(entry.refusedAs)) entry.isAside = false;
  }
  changed();
  return listed().length < count;
}

/** Drops the sightings that have these keys, and counts those that were on the list. */
export function dropChosen(keys) {
  const count = listed().length;
  entries = new Map([...entries].filter(([, entry]) => !keys.includes(entry.key)));
  changed();
  return count - listed().length;
}

function changed() {
  const keys = listed().map((entry) => entry.key);
  sessionStorage.setItem(storageKey, JSON.stringify([...entries]));
  part("show-chosen").hidden = !keys.length;
  part("show-chosen").textContent = `${keys.length} chosen: see and save`;
  for (const item of [...list.children]) {
    if (!keys.includes(item.dataset.key)) item.remove();
  }
  if (!keys.length) part("chosen").close();
  dispatchEvent(new Event("chosen"));
}

function clear() {
  entries.clear();
  changed();
}

function row(entry) {
  const item = fromTemplate("chosen-row");
  item.dataset.key = entry.key;
  showPicture(item.querySelector(".picture"), `api/images/${entry.key}`);
  const lines = [entry.name, entry.when, entry.where, `Rank ${entry.rank} for: ${entry.title}`, entry.verdict];
  item.querySelector("p").textContent = lines.filter(Boolean).join("\n");
  item.querySelector("button").onclick = () => {
    (item.nextElementSibling ?? part("chosen")).querySelector("button").focus();
    say("chosen-status", "");
    choose(entry, false);
  };
  return item;
}

/** One search ranks otherwise once the index has changed. Where two entries then have one rank, its turns are numbered. */
function titleOf(entry, all) {
  const own = all.filter((other) => other.title === entry.title);
  if (new Set(own.map((other) => other.rank)).size === own.length) return entry.title;
  const revisions = [...new Set(own.map((other) => other.revision))];
  return `${entry.title}; search ${revisions.indexOf(entry.revision) + 1}`;
}

async function save({ form, name }) {
  const saved = listed();
  const judgement = ({ key, fits, misfits, likely_same_as, note }) => [key, { fits, misfits, likely_same_as, note }];
  const json = {
    matches: saved.map((entry) => [entry.key, entry.score, entry.rank, titleOf(entry, saved)]),
    judgements: Object.fromEntries(saved.map(judgement)),
  };
  say("chosen-status", "Saving…");
  const { headers } = await deliver(async () => {
    const response = await request(`api/save/${form}`, { json, seconds: 300 });
    return { name, blob: await response.blob(), headers: response.headers };
  });
  for (const entry of saved) entry.isSaved = true;
  changed();
  const leftOut = Number(headers.get("Left-Out"));
  say("chosen-status", leftOut ? `Saved, except for ${leftOut} that the index no longer has.` : `Saved as ${name}.`);
}

part("show-chosen").onclick = () => {
  list.replaceChildren(...listed().map(row));
  say("chosen-status", "");
  openDialog(part("chosen"));
};
part("clear").onclick = () => {
  if (confirm(`Take ${counted(listed().length)} off your list?`)) clear();
};
part("account").onsubmit = (event) => {
  const question = `Logging out empties your list of ${counted(listed().length)}, which is not saved. Log out anyway?`;
  if (hasUnsaved() && !confirm(question)) event.preventDefault();
  else clear();
};
addEventListener("beforeunload", (event) => {
  if (hasUnsaved() && !isLeaving) event.preventDefault(); // the browser then asks, as the list ends with the tab
});
for (const button of document.querySelectorAll("[data-form]")) {
  button.onclick = () => save(button.dataset).catch((error) => say("chosen-status", error.message, true));
}
