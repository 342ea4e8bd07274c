// The label editor. label_editor.py builds its data.
const PAGE_SIZE = 24;
const FILTERS = [
  ["Probably wrong", (suspect) => suspect.isLikely],
  ["Another class suggested", (suspect) => suspect.suggested !== suspect.label],
  ["All examples", () => true],
  ["Changed by you", (suspect) => getChosenLabel(suspect) !== suspect.label],
];

const getElement = (id) => document.getElementById(id);
const formatCount = (count) => count.toLocaleString("en-US");
const { fingerprint, classNames, suspects, list } = JSON.parse(getElement("editor-data").text);
const storagePrefix = `fvr-review:${fingerprint}:`;

// Maps a path to the chosen class index. A rejected suggestion maps to the original label.
const decisions = new Map();
let filteredSuspects = [];
let selectedIndex = 0;
let pendingFrameId = 0;

function getChosenLabel(suspect) {
  return decisions.get(suspect.path) ?? suspect.label;
}

// Access to localStorage throws if the browser blocks it, or if its quota is exceeded.
function accessStorage(callback) {
  try {
    callback(localStorage);
  } catch {
    getElement("storage-error").hidden = false;
  }
}

function loadDecision(path, storedClassName) {
  const label = classNames.indexOf(storedClassName);
  if (label >= 0) {
    decisions.set(path, label);
  } else {
    decisions.delete(path);
  }
}

// Applies a decision from another tab. A bulk change there fires one event per suspect.
function handleStorageChange({ key, newValue }) {
  if (!key?.startsWith(storagePrefix)) return;
  loadDecision(key.slice(storagePrefix.length), newValue);
  cancelAnimationFrame(pendingFrameId);
  pendingFrameId = requestAnimationFrame(() => selectSuspect(selectedIndex));
}

// One item per decision, so that two tabs do not overwrite each other. A null label clears it.
function setDecision({ path }, label) {
  if (label === null) {
    decisions.delete(path);
    accessStorage((storage) => storage.removeItem(storagePrefix + path));
  } else {
    decisions.set(path, label);
    accessStorage((storage) => storage.setItem(storagePrefix + path, classNames[label]));
  }
}

function getFileUrl(path) {
  const url = new URL("file:///");
  url.pathname = path.replace(/[%\\\t\r\n]/g, encodeURIComponent);
  return url.href;
}

function createCard(suspect, index) {
  const card = getElement("card-template").content.firstElementChild.cloneNode(true);
  const getChild = (selector) => card.querySelector(selector);
  const name = suspect.path.split("/").slice(-2).join("/");
  card.dataset.index = index;
  getChild(".label").textContent = classNames[suspect.label];
  getChild(".suggested").textContent = classNames[suspect.suggested];
  getChild(".suggestion").hidden = suspect.suggested === suspect.label;
  getChild(".score").textContent = `${Math.round(100 * suspect.score)}%`;
  getChild(".name").textContent = name;
  if (suspect.thumbnail || list) {
    Object.assign(getChild("img"), { src: suspect.thumbnail ?? getFileUrl(suspect.path), alt: name });
  } else {
    getChild("img").remove();
  }
  card.addEventListener("focusin", () => selectSuspect(index));
  if (list) {
    const applyDecision = (label) => {
      setDecision(suspect, label);
      selectSuspect(index);
    };
    // A click on a pressed button clears the decision.
    const toggleDecision = (label) => applyDecision(decisions.get(suspect.path) === label ? null : label);
    getChild(".accept").disabled = suspect.suggested === suspect.label;
    getChild(".accept").addEventListener("click", () => toggleDecision(suspect.suggested));
    getChild(".reject").addEventListener("click", () => toggleDecision(suspect.label));
    getChild("select").addEventListener("change", (event) => applyDecision(event.target.selectedIndex));
  }
  return card;
}

function updateCard(card) {
  const index = Number(card.dataset.index);
  card.classList.toggle("selected", index === selectedIndex);
  if (!list) return;
  const suspect = filteredSuspects[index];
  const isKept = decisions.get(suspect.path) === suspect.label;
  const isChanged = getChosenLabel(suspect) !== suspect.label;
  card.classList.toggle("kept", isKept);
  card.classList.toggle("changed", isChanged);
  card.querySelector(".accept").ariaPressed = isChanged && getChosenLabel(suspect) === suspect.suggested;
  card.querySelector(".reject").ariaPressed = isKept;
  card.querySelector("select").selectedIndex = getChosenLabel(suspect);
}

function updateToolbar() {
  const page = Math.floor(selectedIndex / PAGE_SIZE) + 1;
  const pageCount = Math.max(Math.ceil(filteredSuspects.length / PAGE_SIZE), 1);
  Object.assign(getElement("page"), { value: page, max: pageCount });
  getElement("page-count").textContent = formatCount(pageCount);
  getElement("previous-page").disabled = page === 1;
  getElement("next-page").disabled = page === pageCount;
  for (const option of getElement("filter").options) {
    const [title, matchesFilter] = FILTERS[option.index];
    option.text = `${title} (${formatCount(suspects.filter(matchesFilter).length)})`;
  }
  if (!list) return;
  const decided = filteredSuspects.filter(({ path }) => decisions.has(path));
  const changed = decided.filter((suspect) => getChosenLabel(suspect) !== suspect.label);
  getElement("progress").textContent =
    `${formatCount(changed.length)} changed, ${formatCount(decided.length - changed.length)} kept, ` +
    `${formatCount(filteredSuspects.length - decided.length)} undecided`;
}

// Only the page of the selected suspect is in the document.
function selectSuspect(index) {
  selectedIndex = Math.max(Math.min(index, filteredSuspects.length - 1), 0);
  const start = selectedIndex - (selectedIndex % PAGE_SIZE);
  const container = getElement("suspects");
  if (container.firstElementChild?.dataset.index !== String(start)) {
    const pageSuspects = filteredSuspects.slice(start, start + PAGE_SIZE);
    container.replaceChildren(...pageSuspects.map((suspect, offset) => createCard(suspect, start + offset)));
  }
  [...container.children].forEach(updateCard);
  updateToolbar();
}

function focusSuspect(index) {
  selectSuspect(index);
  const card = document.querySelector(".suspect.selected");
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

// Selects the first undecided suspect, so that a reload resumes the review.
function applyFilter() {
  const [, matchesFilter] = FILTERS[getElement("filter").selectedIndex];
  filteredSuspects = suspects.filter(matchesFilter);
  getElement("no-suspects").hidden = filteredSuspects.length > 0;
  getElement("suspects").replaceChildren();
  selectSuspect(filteredSuspects.findIndex(({ path }) => !decisions.has(path)));
}

// The shortcuts also apply in a closed <select>, where "r" would otherwise choose a class.
function handleKey(event) {
  const suspect = filteredSuspects[selectedIndex];
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (!suspect || hasModifier || event.target.matches("input")) return;
  const key = event.key.toLowerCase();
  const labelsByKey = { a: suspect.suggested, r: suspect.label, u: null };
  if (list && key in labelsByKey) {
    setDecision(suspect, labelsByKey[key]);
    focusSuspect(key === "u" ? selectedIndex : selectedIndex + 1);
  } else if (key === "arrowleft" || key === "arrowright") {
    focusSuspect(selectedIndex + (key === "arrowleft" ? -1 : 1));
  } else {
    return;
  }
  event.preventDefault();
}

function acceptRemaining() {
  const remaining = filteredSuspects.filter(
    (suspect) => !decisions.has(suspect.path) && suspect.suggested !== suspect.label,
  );
  if (!confirm(`Suggestions to accept: ${formatCount(remaining.length)}. Continue?`)) return;
  for (const suspect of remaining) setDecision(suspect, suspect.suggested);
  selectSuspect(selectedIndex);
}

function clearDecisions() {
  if (!confirm(`Decisions to clear: ${formatCount(decisions.size)}. Continue?`)) return;
  for (const path of [...decisions.keys()]) setDecision({ path }, null);
  applyFilter();
}

function formatCsvRow(cells) {
  const quoteCell = (cell) => (/^ |[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  return `${cells.map(quoteCell).join(",")}\r\n`;
}

function downloadList() {
  const rows = list.rows.map(([path, label, ...otherCells]) => [
    path,
    list.classCells[decisions.get(path) ?? label],
    list.classCells[label],
    ...otherCells,
  ]);
  const file = new Blob([list.header, ...rows].map(formatCsvRow), { type: "text/csv" });
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(file),
    download: list.fileName,
  });
  link.click();
  URL.revokeObjectURL(link.href);
}

function showPage(page) {
  focusSuspect((page - 1) * PAGE_SIZE);
}

if (list) {
  accessStorage((storage) => {
    for (const { path } of suspects) loadDecision(path, storage.getItem(storagePrefix + path));
  });
  getElement("accept-remaining").addEventListener("click", acceptRemaining);
  getElement("clear-decisions").addEventListener("click", clearDecisions);
  getElement("download").addEventListener("click", downloadList);
  addEventListener("storage", handleStorageChange);
}
const filterSelect = getElement("filter");
filterSelect.append(...FILTERS.slice(0, list ? undefined : -1).map(() => new Option()));
filterSelect.selectedIndex = Math.max(FILTERS.findIndex(([, matchesFilter]) => suspects.some(matchesFilter)), 0);
filterSelect.addEventListener("change", applyFilter);
const pageInput = getElement("page");
pageInput.addEventListener("change", () => showPage(Math.round(pageInput.valueAsNumber) || 1));
getElement("previous-page").addEventListener("click", () => showPage(pageInput.valueAsNumber - 1));
getElement("next-page").addEventListener("click", () => showPage(pageInput.valueAsNumber + 1));
addEventListener("keydown", handleKey);
applyFilter();
