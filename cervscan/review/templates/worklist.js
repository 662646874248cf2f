// The worklist never reorders itself under the pointer. It offers a refresh instead.
const newer = document.querySelector("#newer");
const chooser = document.querySelector("[type=file]");

function report(text, className) {
  document.querySelector("#imported").append(Object.assign(document.createElement("p"), { textContent: text, className }));
}

setInterval(async () => {
  const version = await request("/version").catch(() => newer.dataset.version);
  if (version !== newer.dataset.version) newer.hidden = false;
}, 3000);
newer.addEventListener("click", (event) => (event.preventDefault(), location.reload()));
window.addEventListener("pageshow", (event) => event.persisted && location.reload());
document.querySelector("#import").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", async () => {
  for (const file of chooser.files) {
    try {
      report(await request(`/import?name=${encodeURIComponent(file.name)}`, file), "alert");
    } catch (error) {
      report(`Not imported. ${error.message}`, "alert failed");
    }
  }
  chooser.value = "";
});
