// The slide itself. At zoom 0 a pixel of the screen is a pixel of the scan, and y points down.
const MOST_OUTLINES = 1000;
const SMALLEST_OUTLINE_PX = 10; // a smaller one is drawn as a dot
const CELL_MPP = 0.3; // about what a 40× objective shows
const at = (x, y) => L.latLng(-y, x);
const span = ([x0, y0, x1, y1]) => L.latLngBounds(at(x0, y0), at(x1, y1));
const whole = span([0, 0, ...slide.size]);
const plane = one("#plane");
const cellZoom = Math.round(Math.log2(slide.mpp / CELL_MPP));

const map = L.map("viewer", {
  crs: L.CRS.Simple,
  minZoom: -slide.coarsestLevel,
  maxZoom: Math.max(cellZoom + 2, 0),
  maxBounds: whole.pad(1),
  zoomSnap: 0.5,
  keyboard: false,
  doubleClickZoom: false,
  attributionControl: false,
  fadeAnimation: false,
  preferCanvas: true,
});
map.setMinZoom(Math.min(Math.floor(map.getBoundsZoom(whole)), cellZoom));

// The stored coverage map lies under the tiles, and stands in where there are none.
map.createPane("coverage").style.zIndex = 100;
L.imageOverlay(address("coverage"), whole, { pane: "coverage" }).addTo(map);
const tiles = L.tileLayer("", { tileSize: slide.tilePx, bounds: whole, minZoom: -slide.coarsestLevel, maxNativeZoom: 0, errorTileUrl: L.Util.emptyImageUrl });
tiles.getTileUrl = ({ x, y, z }) => address(`tile/${plane.value}/${-z}/${x}/${y}`);
const outlines = L.layerGroup().addTo(map);
let drawn = [];
let staysPut = false;
let isFitted = false; // the zoom was lowered to show a large finding whole

// Every cell that has an outline, as [id, class, box].
function outlined() {
  const cells = new Map(slide.listed.map((cell) => [cell[0], cell]));
  for (const [id, { name, boxLevel0 }] of Object.entries(store.decisions)) cells.set(id, [id, name, boxLevel0]);
  return [...cells.values()];
}

const selectedBox = () => review.current && new URL(review.current.querySelector("img").src).searchParams.get("box").split(",").map(Number);

function drawOutline(box, color, weight, dashArray) {
  const isDot = (box[2] - box[0]) * 2 ** map.getZoom() < SMALLEST_OUTLINE_PX;
  const shape = (style) => (isDot ? L.circleMarker(span(box).getCenter(), { radius: weight + 1, ...style }) : L.rectangle(span(box).pad(0.05), style));
  outlines.addLayer(shape({ color: "#fff", weight: weight + 2, opacity: 0.6, fill: false, interactive: false }));
  outlines.addLayer(shape({ color, weight, dashArray, fill: isDot, fillOpacity: 1, interactive: false }));
}

function drawOutlines() {
  outlines.clearLayers();
  drawn = [];
  if (document.body.classList.contains("no-outlines")) return;
  const view = map.getBounds();
  drawn = outlined().filter(([, , box]) => view.intersects(span(box))).slice(0, MOST_OUTLINES);
  for (const [, name, box] of drawn.toReversed()) {
    drawOutline(box, `rgb(${slide.colours[name] ?? [70, 70, 70]})`, 2, name === NOT_A_CELL ? "4" : null);
  }
  if (review.current) drawOutline(selectedBox(), "#1f5fbf", 3);
}

function drawScaleBar() {
  const micronsPerPx = slide.mpp / 2 ** map.getZoom();
  const decade = 10 ** Math.floor(Math.log10(140 * micronsPerPx));
  const microns = decade * [5, 2, 1].find((step) => step * decade <= 140 * micronsPerPx);
  one("#scale-bar").style.width = `${microns / micronsPerPx}px`;
  one("#scale-bar").textContent = microns < 1000 ? `${microns} µm` : `${microns / 1000} mm`;
}

function focusOn(number) {
  const before = plane.dataset.shown;
  plane.value = number;
  plane.dataset.shown = plane.value;
  plane.nextElementSibling.value = `${Number(plane.value) + 1} of ${Number(plane.max) + 1}`;
  if (before !== plane.value && map.hasLayer(tiles)) tiles.redraw();
}

const isOn = (key) => one(`[data-key=${key}]`).getAttribute("aria-pressed") === "true";

function setMarking(on) {
  one("[data-key=m]").ariaPressed = on;
  one("#viewer").classList.toggle("marking", on);
  if (on) review.hint("Click the cell's nucleus on the slide.");
}

function showCoverage(on) {
  one("[data-key=c]").ariaPressed = on;
  one("#key").hidden = !on;
  tiles.setOpacity(on ? 0.25 : 1);
}

// A click on an outline chooses its cell. While marking, it chooses any place.
async function choose({ lng: x, lat }) {
  const y = -lat;
  const reach = (box) => Math.max((box[2] - box[0]) / 2, 8 / 2 ** map.getZoom());
  const distance = ([, , box]) => Math.max(Math.abs((box[0] + box[2]) / 2 - x), Math.abs((box[1] + box[3]) / 2 - y));
  const [hit] = drawn.filter((cell) => distance(cell) <= reach(cell[2])).sort((a, b) => distance(a) - distance(b));
  const isMark = isOn("m");
  if (isMark ? !whole.contains(at(x, y)) : !hit) return;
  setMarking(false);
  try {
    const shown = !isMark && all("main .cell").find(({ dataset }) => dataset.id === hit[0] && !dataset.neighbours);
    const tile = shown || addChosen(await request(address("cell", isMark ? { x, y, plane: plane.value } : { id: hit[0] })));
    staysPut = map.getZoom() >= cellZoom - 1;
    review.select(tile);
    if (isMark) review.hint("Now give it a class. It is saved then.");
  } catch (error) {
    fail("That cell could not be chosen", error);
  }
}

document.addEventListener("selected", ({ detail: tile }) => {
  if (tile && slide.hasScan && !staysPut) {
    const wholeZoom = map.getBoundsZoom(span(selectedBox()).pad(0.1));
    const preferredZoom = map.getZoom() >= cellZoom - 1 && !isFitted ? map.getZoom() : cellZoom;
    const zoom = Math.min(preferredZoom, wholeZoom);
    isFitted = zoom < preferredZoom;
    if (!isGroup(tile)) focusOn(tile.dataset.plane);
    showCoverage(false);
    map.setView(span(selectedBox()).getCenter(), zoom, { animate: false });
  }
  staysPut = false;
  drawOutlines();
});
document.addEventListener("decided", drawOutlines);
document.addEventListener("outlines", drawOutlines);
document.addEventListener("keydown", ({ key, target }) => {
  if (one("dialog[open]") || target.closest?.("select")) return;
  const keys = { ",": () => focusOn(plane.value - 1), ".": () => focusOn(Number(plane.value) + 1), "+": () => map.zoomIn(), "=": () => map.zoomIn(), "-": () => map.zoomOut() };
  if (Object.hasOwn(keys, key)) keys[key]();
});
plane.addEventListener("input", () => focusOn(plane.value));
plane.addEventListener("change", () => plane.blur());
one("[data-key=m]").addEventListener("command", () => slide.hasScan && setMarking(!isOn("m")));
one("[data-key=w]").addEventListener("command", () => map.fitBounds(whole, { animate: false }));
one("[data-key=c]").addEventListener("command", () => {
  showCoverage(!isOn("c"));
  if (isOn("c")) map.fitBounds(whole, { animate: false });
});
map.on("moveend", () => (drawOutlines(), drawScaleBar()));
map.on("click", ({ latlng }) => choose(latlng));
map.fitBounds(whole);
focusOn(plane.value);
if (slide.hasScan) tiles.addTo(map);
if (review.current) review.select(review.current);
