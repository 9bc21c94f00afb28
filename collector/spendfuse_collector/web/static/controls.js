// Conveniences. Every link and form also works without them.

const dialog = document.querySelector("dialog");

// Null if the collector can't be reached.
function fetchPage(address) {
  return fetch(address)
    .then((reply) => reply.text())
    .then((html) => new DOMParser().parseFromString(html, "text/html"), () => null);
}

// Shows the confirmation page that a link leads to in a dialog, or else follows the link.
async function confirmInDialog(link) {
  const form = (await fetchPage(link.href))?.querySelector("form.confirm");
  if (!form) return location.assign(link.href);
  dialog.close();
  dialog.replaceChildren(form);
  dialog.showModal();
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu.contains(except)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

document.addEventListener("click", (event) => {
  closeMenus(event.target);
  const link = event.target.closest("a[data-confirm]");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    confirmInDialog(link);
  } else if (event.target.closest("dialog [data-cancel]")) {
    event.preventDefault();
    dialog.close();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenus(null);
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, select, dialog")) {
    event.preventDefault();
    search.select();
  }
});

// A double click must not start two kills.
let lastSentAt = -Infinity;
document.addEventListener("submit", (event) => {
  if (!event.target.matches(".confirm")) return;
  if (event.timeStamp - lastSentAt < 2000) event.preventDefault();
  else lastSentAt = event.timeStamp;
});

// A choice made with the pointer shows at once. Arrow keys pass over many, so they get a button.
for (const form of document.querySelectorAll("form[data-instant]")) {
  const button = form.querySelector("button");
  button.hidden = true;
  form.addEventListener("keydown", () => { button.hidden = false; });
  form.addEventListener("change", () => button.hidden && form.submit());
}

// A page that waits for something reloads once it is there.
async function reloadWhenReady() {
  const fresh = document.hidden ? null : await fetchPage(location.href);
  if (fresh && !fresh.querySelector("[data-waiting]") && !dialog.open) location.reload();
  else setTimeout(reloadWhenReady, 1500);
}

if (document.querySelector("[data-waiting]")) setTimeout(reloadWhenReady, 1500);
