// Selecting, enlarging and deciding cells, on a static page and in the station alike.
const NOT_A_CELL = "Not a cell";
const DOUBLE_CLICK_MS = 500;
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const shownTiles = (selector) => all(selector).filter((tile) => !tile.closest("[hidden]"));
const isGroup = (tile) => tile.classList.contains("crowded");
const slide = JSON.parse(one("#slide").textContent);

// A tile's own cell, and the neighbours that share its picture.
function cellsOf({ dataset }) {
  const own = { id: dataset.id, name: dataset.name, box: JSON.parse(dataset.box), plane: Number(dataset.plane) };
  return [own, ...JSON.parse(dataset.neighbours ?? "[]")];
}

// A store has:
//   decisions       by cell id: {name, box, plane}, and in the station {by, disputed} too
//   suspects        the ids of the cells that there are to review
//   own(id)         this reviewer's decision on a cell, or null
//   save(cells)     stores each cell's name, or withdraws it if that is null; resolves to whether it did
class Review {
  current = null;
  #store;
  #undoable = [];
  #saving = false;
  #clickedAt = -Infinity;
  #hintTimer;

  constructor(store) {
    this.#store = store;
    document.addEventListener("keydown", (event) => this.#onKey(event));
    document.addEventListener("click", (event) => this.#onClick(event));
    document.addEventListener("dblclick", (event) => event.target.closest(".cell") && this.#enlarge(true));
    document.addEventListener("error", (event) => event.target.closest?.(".cell")?.classList.add("missing"), true);
    one("#export").addEventListener("click", () => this.#export());
    this.restart();
  }

  // Begin at the first tile that is still to be decided.
  restart() {
    this.#undoable = [];
    this.select(shownTiles(".suspects .cell").find((tile) => this.#undecided(tile).length) ?? null);
  }

  select(tile) {
    this.current = tile;
    tile?.scrollIntoView({ block: "nearest", inline: "nearest" });
    this.draw();
    document.dispatchEvent(new CustomEvent("selected", { detail: tile }));
  }

  hint(text) {
    one("#hint").textContent = text;
    clearTimeout(this.#hintTimer);
    this.#hintTimer = setTimeout(() => (one("#hint").textContent = ""), 3000);
  }

  draw() {
    const { decisions, suspects } = this.#store;
    for (const tile of all(".cell")) this.#drawTile(tile);
    const done = suspects.filter((id) => id in decisions).length;
    const others = Object.keys(decisions).length - done;
    one("#tally").textContent = `${done} of ${suspects.length} reviewed` + (others ? `, and ${others} more` : "");
    one("#export").disabled = !(done + others);
    if (!this.current) one("#enlarged").hidden = true;
    if (one("#enlarged").hidden) return;
    const [{ box, plane }] = cellsOf(this.current);
    const place = `x ${Math.round((box[0] + box[2]) / 2)}, y ${Math.round((box[1] + box[3]) / 2)} px in QuPath`;
    const caption = this.current.querySelector("figcaption").textContent;
    one("#enlarged > div").replaceChildren(this.current.querySelector(".picture").cloneNode(true));
    one("#details").textContent = `${caption} · ${place}${plane ? `, focal plane ${plane}` : ""}`;
  }

  // Give the selected tile's cells a class or, with none named, the classes that the model gave them.
  async decide(name) {
    const tile = this.current;
    if (!tile) return this.hint("Select a cell first.");
    if (isGroup(tile)) return this.hint("A crowded group is not graded as one cell. Press → for the next finding.");
    if (!this.#isInView(tile)) {
      this.select(tile);
      return this.hint("The selected cell was out of view. Here it is: decide again.");
    }
    const picture = tile.querySelector("img");
    if (!picture.complete || !picture.naturalWidth) return this.hint("This cell's picture is not there, so nothing was decided.");
    const undecided = this.#undecided(tile);
    const cells = (undecided.length ? undecided : cellsOf(tile)).map((cell) => ({ ...cell, name: name ?? cell.name }));
    if (!cells[0].name) return this.hint("Choose a class for this cell.");
    const before = cells.map((cell) => ({ ...cell, name: this.#store.own(cell.id) }));
    if (!(await this.#save(cells))) return;
    this.#undoable.push([tile, before]);
    if (tile !== this.current || !tile.closest(".suspects")) return this.draw();
    const tiles = shownTiles(".suspects .cell");
    const next = tiles.slice(tiles.indexOf(tile) + 1).find((each) => this.#undecided(each).length);
    this.select(next ?? null);
    if (!next) this.hint("That was the last cell here.");
  }

  async #undo() {
    if (!this.#undoable.length) return this.hint("Nothing to undo.");
    const [tile, before] = this.#undoable.at(-1);
    this.select(tile);
    if (await this.#save(before)) this.#undoable.pop();
    this.draw();
  }

  // A key pressed while a decision is being saved would decide a cell that is not yet shown.
  async #save(cells) {
    if (this.#saving) return false;
    this.#saving = true;
    try {
      return await this.#store.save(cells);
    } finally {
      this.#saving = false;
    }
  }

  #undecided(tile) {
    return cellsOf(tile).filter((cell) => !(cell.id in this.#store.decisions));
  }

  #isInView(tile) {
    if (!one("#enlarged").hidden) return true;
    const { left, top, width, height } = tile.getBoundingClientRect();
    return [0.15, 0.75].every((down) => tile.contains(document.elementFromPoint(left + width / 2, top + height * down)));
  }

  #drawTile(tile) {
    const cells = cellsOf(tile);
    const made = cells.map((cell) => this.#store.decisions[cell.id]).filter(Boolean);
    const isWhole = made.length === cells.length;
    const names = [...new Set(made.map((decision) => decision.name))];
    const isAccepted = isWhole && made.every((decision, k) => decision.name === cells[k].name);
    const disputes = made.map((decision) => decision.disputed).filter(Boolean);
    tile.classList.toggle("current", tile === this.current);
    tile.classList.toggle("decided", isWhole);
    tile.classList.toggle("disputed", disputes.length > 0);
    tile.classList.toggle("rejected", isWhole && names.join() === NOT_A_CELL);
    const label = tile.querySelector(".decision");
    const text = !made.length ? "" : !isWhole ? `${made.length} of ${cells.length}` : isAccepted ? "✓" : `→ ${names.join(", ")}`;
    if (label.textContent !== text) label.textContent = text;
    label.title = disputes[0] ?? made[0]?.by ?? "";
  }

  #enlarge(shown) {
    one("#enlarged").hidden = !shown;
    this.draw();
  }

  #move(step) {
    const tiles = shownTiles(".cell");
    this.select(tiles[tiles.indexOf(this.current) + step] ?? this.current);
  }

  #moveRow(direction) {
    if (!this.current) return this.#move(1);
    const here = this.current.getBoundingClientRect();
    const distance = (tile) => {
      const there = tile.getBoundingClientRect();
      return direction * (there.top - here.top) > 1 ? 100 * Math.abs(there.top - here.top) + Math.abs(there.left - here.left) : Infinity;
    };
    this.select(shownTiles("main .cell").reduce((best, tile) => (distance(tile) < distance(best) ? tile : best), this.current));
  }

  #command(key) {
    const commands = {
      a: () => this.decide(),
      x: () => this.decide(NOT_A_CELL),
      u: () => this.#undo(),
      o: () => {
        one("[data-key=o]").ariaPressed = !document.body.classList.toggle("no-outlines");
        document.dispatchEvent(new Event("outlines"));
      },
      enter: () => this.#enlarge(one("#enlarged").hidden),
      escape: () => this.#enlarge(false),
      arrowright: () => this.#move(1),
      arrowleft: () => this.#move(-1),
      arrowdown: () => this.#moveRow(1),
      arrowup: () => this.#moveRow(-1),
    };
    const button = all("[data-key]").find((each) => each.dataset.key === key);
    if (Object.hasOwn(commands, key)) return commands[key];
    return button && (button.dataset.name ? () => this.decide(button.dataset.name) : () => button.dispatchEvent(new Event("command")));
  }

  #onKey(event) {
    const key = event.key.toLowerCase();
    const isOwnKey = event.target.closest?.("select") || (key === "enter" && event.target.closest?.("a, button, summary"));
    const command = this.#command(key);
    if (!command || isOwnKey || one("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!event.repeat || key.startsWith("arrow")) command(); // a held key must not decide cells unseen
  }

  #onClick(event) {
    const button = event.target.closest("[data-key]");
    const tile = event.target.closest(".cell");
    if (tile || (button && event.detail)) document.activeElement.blur(); // so that Enter does not press it again
    if (tile) return this.select(tile);
    if (!button || (event.detail > 1 && event.timeStamp - this.#clickedAt < DOUBLE_CLICK_MS)) return;
    this.#clickedAt = event.timeStamp;
    this.#command(button.dataset.key)();
  }

  #export() {
    const features = Object.entries(this.#store.decisions).map(([id, { name, box: [x0, y0, x1, y1], plane }]) => ({
      type: "Feature",
      id,
      geometry: {
        type: "Polygon",
        coordinates: [[[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]],
        ...(plane && { plane: { c: -1, z: plane, t: 0 } }),
      },
      properties: { objectType: "annotation", classification: { name, color: slide.colours[name] ?? [128, 128, 128] } },
    }));
    const text = JSON.stringify({ type: "FeatureCollection", cervscan: { format_version: 1 }, features });
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "application/geo+json" }));
    link.download = `${slide.stem}.geojson`;
    link.click();
  }
}
