// The sign-out form. Nothing in it is chosen beforehand.
const form = one("#sign-out form");

function checkSignOut() {
  const isUnsatisfactory = form.adequacy.value === "Unsatisfactory";
  const names = Object.values(store.decisions).map(({ name }) => name);
  const found = [...new Set(names)].filter((name) => name !== NOT_A_CELL && !slide.normalClasses.includes(name));
  one("#categories").disabled = isUnsatisfactory;
  one("#conflict").hidden = !found.length || !(isUnsatisfactory || form.category.value === "NILM");
  one("#conflict").textContent = `Cells on this slide are marked ${found.join(", ")}.`;
}

one("[data-key=s]").addEventListener("command", () => {
  one("#progress").textContent = store.suspects.length ? `Listed cells: ${one("#tally").textContent}.` : "";
  checkSignOut();
  one("#sign-out").showModal();
});
one("#cancel").addEventListener("click", () => one("#sign-out").close());
form.addEventListener("change", checkSignOut);
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { settles = 0, ...filled } = Object.fromEntries(new FormData(form));
  const button = form.querySelector(".primary");
  button.disabled = true;
  try {
    location.assign(await request(address("sign-out"), JSON.stringify({ ...filled, settles: Number(settles) })));
  } catch (error) {
    button.disabled = false;
    fail("The sign-out was NOT saved", error);
  }
});
