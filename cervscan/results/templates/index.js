// Sorting and filtering the worklist. The choices outlast a visit to a slide.
const PAGE_ROWS = 100;
const body = document.querySelector("tbody");
const headers = [...document.querySelectorAll("th")];
const search = document.querySelector("#search");
const end = document.querySelector("#end");
const collator = new Intl.Collator(undefined, { numeric: true });
const storageKey = `cervscan/worklist${location.pathname}`;
const view = { words: "", kind: "", column: null, ascending: false };
let rows = [...body.rows];
let matching = rows;
let shown = PAGE_ROWS;

function withStorage(action) {
  try {
    action();
  } catch {
    // The list then starts afresh at each visit.
  }
}

// Only names and words are searched, so that "0103" never matches a count.
const searched = (row) => (row.searched ??= [...row.querySelectorAll(".text")].map((cell) => cell.textContent).join("\n").toLowerCase());

function filter() {
  const words = view.words.toLowerCase().split(/\s+/).filter(Boolean);
  matching = rows.filter((row) => (!view.kind || row.classList.contains(view.kind)) && words.every((word) => searched(row).includes(word)));
  const visible = new Set(matching.slice(0, shown));
  for (const row of rows) if (row.hidden === visible.has(row)) row.hidden = !row.hidden;
  for (const button of document.querySelectorAll("nav [data-show]")) button.ariaPressed = button.dataset.show === view.kind;
  end.textContent = visible.size < rows.length ? `Showing ${visible.size} of ${rows.length} slides.` : "";
  withStorage(() => sessionStorage.setItem(storageKey, JSON.stringify(view)));
}

function sort() {
  for (const header of headers) header.ariaSort = null;
  headers[view.column].ariaSort = view.ascending ? "ascending" : "descending";
  const key = new Map(rows.map((row) => [row, row.cells[view.column].textContent.replace(/(?<=\d),(?=\d{3})/g, "")]));
  rows = rows.toSorted((a, b) => collator.compare(key.get(a), key.get(b)) * (view.ascending ? 1 : -1));
  body.append(...rows);
}

// A slide's page links here to go on to the next slide in the list as it was last shown.
function goOn(from) {
  const links = matching.map((row) => row.querySelector("a")).filter(Boolean);
  const same = (link) => decodeURI(link.pathname) === decodeURI(from);
  const next = links.some(same) && links[links.findIndex(same) + 1];
  if (next) location.replace(next.href);
}

search.addEventListener("input", () => ((view.words = search.value), filter()));
for (const [column, header] of headers.entries()) {
  header.addEventListener("click", () => {
    view.ascending = header.ariaSort ? header.ariaSort === "descending" : header.classList.contains("text");
    view.column = column;
    sort();
    filter();
  });
}
for (const button of document.querySelectorAll("[data-show]")) {
  button.addEventListener("click", () => ((view.kind = button.dataset.show), filter()));
}
const more = new IntersectionObserver(([{ isIntersecting }]) => {
  if (isIntersecting && shown < matching.length) ((shown += PAGE_ROWS), filter());
}, { rootMargin: "600px" });
more.observe(end);
window.addEventListener("beforeprint", () => ((shown = Infinity), filter()));

// Coming back to the list restores it. Opening it anew shows every slide.
const isReturn = location.hash || performance.getEntriesByType("navigation")[0]?.type !== "navigate";
if (isReturn) withStorage(() => Object.assign(view, JSON.parse(sessionStorage.getItem(storageKey))));
search.value = view.words;
if (view.column in headers) sort();
filter();
if (location.hash.startsWith("#after=")) goOn(decodeURIComponent(location.hash.slice("#after=".length)));
