// The list of chosen matches. It is kept in the tab's storage, which outlives a reload and ends with the tab.
import { fromTemplate, openDialog, part, say } from "./elements.js";
import { download, request, showPicture } from "./requests.js";

const list = part("chosen").querySelector("ul");
let storageKey = "";
let chosen = new Map(); // by the match's `person`, so that a track is in it once

export const isChosen = (match) => chosen.has(match.person);

export function loadChosen(user) {
  storageKey = `chosen at ${location.pathname} by ${user}`;
  chosen = new Map(JSON.parse(sessionStorage.getItem(storageKey)));
  changed();
}

export function choose(match, isWanted) {
  if (isWanted) chosen.set(match.person, match);
  else chosen.delete(match.person);
  changed();
}

function changed() {
  sessionStorage.setItem(storageKey, JSON.stringify([...chosen]));
  part("show-chosen").hidden = !chosen.size;
  part("show-chosen").textContent = `${chosen.size} chosen: see and save`;
  say("chosen-status", "");
  if (!chosen.size) part("chosen").close();
  dispatchEvent(new Event("chosen"));
}

function row(match) {
  const item = fromTemplate("chosen-row");
  showPicture(item.querySelector(".picture"), `api/images/${match.key}`);
  item.querySelector("p").textContent = `${match.name}\n${match.when}\nRank ${match.rank} for: ${match.title}`;
  item.querySelector("button").onclick = () => {
    (item.nextElementSibling ?? part("chosen")).querySelector("button").focus();
    item.remove();
    choose(match, false);
  };
  return item;
}

async function save({ form, file }) {
  const matches = [...chosen.values()];
  const body = JSON.stringify({
    matches: matches.map((one) => [one.key, one.score, one.rank, one.title]),
    judgements: Object.fromEntries(matches.map(({ key, fits, misfits, understood }) => [key, { fits, misfits, understood }])),
  });
  say("chosen-status", "Saving…");
  const response = await request(`api/save/${form}`, { method: "POST", body, seconds: 300 });
  const leftOut = Number(response.headers.get("Left-Out"));
  download(URL.createObjectURL(await response.blob()), file);
  say("chosen-status", leftOut ? `Saved, except for ${leftOut} that the index no longer has.` : `Saved as ${file}.`);
}

part("show-chosen").onclick = () => {
  list.replaceChildren(...[...chosen.values()].map(row));
  say("chosen-status", "");
  openDialog(part("chosen"));
};
part("clear").onclick = () => {
  chosen.clear();
  changed();
};
part("account").onsubmit = () => sessionStorage.removeItem(storageKey);
for (const button of document.querySelectorAll("[data-form]")) {
  button.onclick = () => save(button.dataset).catch((error) => say("chosen-status", error.message, true));
}
