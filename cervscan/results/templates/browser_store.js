// The static page: decisions are kept in the browser.
function overlap([ax0, ay0, ax1, ay1], [bx0, by0, bx1, by1]) {
  const shared = Math.max(Math.min(ax1, bx1) - Math.max(ax0, bx0), 0) * Math.max(Math.min(ay1, by1) - Math.max(ay0, by0), 0);
  return shared / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared);
}

function withStorage(action) {
  try {
    action();
  } catch {
    one("#unsaved").hidden = false;
  }
}

const store = {
  decisions: {}, // a decision stands even if a later run no longer shows its cell
  get suspects() {
    return shownTiles(".suspects .cell:not(.crowded)").map((tile) => tile.dataset.id);
  },

  own(id) {
    return this.decisions[id]?.name ?? null;
  },

  load() {
    const stored = (key) => localStorage.getItem(`cervscan/1/${key}`);
    withStorage(() => (this.decisions = JSON.parse(stored(slide.key) ?? stored(slide.earlierKey)) ?? this.decisions));
    this.followCells();
  },

  save(cells) {
    for (const { id, ...decision } of cells) {
      if (decision.name) this.decisions[id] = decision;
      else delete this.decisions[id];
    }
    withStorage(() => localStorage.setItem(`cervscan/1/${slide.key}`, JSON.stringify(this.decisions)));
    return true;
  },

  // Another model or engine gives a cell another id, so a decision finds its cell by where it is.
  followCells() {
    const { decisions } = this;
    const cells = all(".cell:not(.crowded)").flatMap(cellsOf);
    const shown = new Set(cells.map((cell) => cell.id));
    const pairs = Object.keys(decisions)
      .filter((id) => !shown.has(id))
      .flatMap((id) => cells.map((cell) => [overlap(decisions[id].box, cell.box), id, cell]))
      .filter(([iou]) => iou > slide.sameCellIou)
      .sort((a, b) => b[0] - a[0]);
    for (const [, earlier, { id, box }] of pairs) {
      if (!(earlier in decisions) || id in decisions) continue;
      decisions[id] = { ...decisions[earlier], box };
      delete decisions[earlier];
    }
  },
};

document.addEventListener("selected", ({ detail: tile }) => {
  for (const dot of all("#map i")) dot.classList.toggle("current", dot.dataset.id === tile?.dataset.id);
});
store.load();
const review = new Review(store);

function showView(name) {
  for (const button of all("[data-view]")) {
    button.ariaPressed = button.dataset.view === name;
    one(`#${button.dataset.view}`).hidden = button.dataset.view !== name;
  }
  history.replaceState(name, ""); // a reload stays on this view
  const ids = new Set(shownTiles(".cell").map((tile) => tile.dataset.id));
  for (const dot of all("#map i")) dot.hidden = !ids.has(dot.dataset.id);
  review.restart();
}

showView(history.state ?? (one("#findings .cell") ? "findings" : "cells"));
for (const button of all("[data-view]")) button.addEventListener("click", () => (button.blur(), showView(button.dataset.view)));
for (const dot of all("#map i")) {
  dot.addEventListener("click", () => review.select(shownTiles(".cell").find((tile) => tile.dataset.id === dot.dataset.id)));
}
window.addEventListener("storage", () => (store.load(), review.draw()));
one("#next").hash = `after=${encodeURIComponent(location.pathname)}`;
