// A slide's page in the station: decisions go to the server, and galleries come from it.
const HEARTBEAT_MS = 20000;
const address = (path, query = {}) => `${slide.link}/${path}?${new URLSearchParams({ result: slide.result, ...query })}`;

// It covers the page, and stays until it is acknowledged.
function fail(title, error) {
  one("#failure h2").textContent = title;
  one("#failure p").textContent = error.message;
  if (!one("#failure").open) one("#failure").showModal();
}

const store = {
  decisions: slide.decisions,
  suspects: slide.listed.map(([id]) => id),
  sent: 0,

  own(id) {
    return this.decisions[id]?.own ?? null;
  },

  async save(cells) {
    try {
      await this.exchange(cells);
      return true;
    } catch (error) {
      fail("That decision was NOT saved", error);
      return false;
    }
  },

  // Only the answer to the newest request is kept, as an older one may arrive after it.
  async exchange(cells) {
    const number = ++this.sent;
    const decisions = await request(address("decisions"), JSON.stringify(cells));
    if (number !== this.sent && !cells.length) return;
    this.decisions = decisions;
    document.dispatchEvent(new Event("decided"));
  },
};
const review = new Review(store);

function element(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content.firstElementChild;
}

// Show a tile of one cell above the gallery, and return it.
function addChosen(html) {
  const tile = element(html);
  one("#marked").hidden = false;
  return all("#marked .cell").find((each) => each.dataset.id === tile.dataset.id) ?? one("#marked .gallery").appendChild(tile);
}

const gallery = {
  next: null,
  loading: null,

  async load(start) {
    const mine = (this.loading = request(address("gallery", { show: one("#show").value, together: one("#together").checked, start })));
    const page = await mine.catch((error) => fail("The cells could not be shown", error));
    if (mine !== this.loading) return;
    this.loading = null;
    if (!page) return;
    if (!start) one("#sections").replaceChildren();
    one("#together").parentElement.hidden = one("#show").value === "findings";
    page.marked.forEach(addChosen);
    for (const [heading, html] of page.tiles) this.section(heading).append(element(html));
    this.next = page.next;
    one("#more").hidden = page.next === null;
    start ? review.draw() : review.restart();
  },

  more() {
    if (this.next !== null && !this.loading) this.load(this.next);
  },

  section(heading) {
    if (all("#sections h2").at(-1)?.textContent !== heading) {
      one("#sections").append(Object.assign(element("<h2></h2>"), { textContent: heading }), element('<div class="gallery suspects"></div>'));
    }
    return one("#sections").lastElementChild;
  },
};

if (one("#show")) {
  for (const control of all("#show, #together")) control.addEventListener("change", () => (control.blur(), gallery.load(0)));
  one("#more").addEventListener("click", () => gallery.more());
  new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && gallery.more(), { root: one("main"), rootMargin: "900px" }).observe(one("#more"));
  gallery.load(0);
}
one("#other").addEventListener("change", ({ target }) => {
  const name = target.value;
  target.value = "";
  target.blur();
  review.decide(name);
});
setInterval(() => store.exchange([]).then(() => review.draw(), () => {}), HEARTBEAT_MS); // a failure shows at the next decision
window.addEventListener("pageshow", (event) => event.persisted && location.reload());
