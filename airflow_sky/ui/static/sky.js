"use strict";
// The server draws the pages. This keeps them fresh, and fits them into Airflow's frame.

const SOON = 1000;
const LATER = 5000;
const page = document.documentElement;
const host = window.frameElement?.ownerDocument; // Airflow's own page, unless ours was opened alone

const outer = host?.defaultView ?? window; // whose URL people see, reload and pass on
const outerPath = outer.location.pathname;
const OURS = ["q", "status", "dag", "pool", "user", "range", "stack", "page", "job"];

function partOf(search, isOurs) {
  return [...new URLSearchParams(search)].filter(([name]) => OURS.includes(name) === isOurs);
}

function queryOf(pairs) {
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

// Airflow opens its frame without its own query.
const wanted = () => queryOf(partOf(outer.location.search, true));
if (host && wanted() !== queryOf(partOf(location.search, true))) location.replace(location.pathname + wanted());

function followTheme() {
  const dark = host ? host.documentElement.classList.contains("dark") : matchMedia("(prefers-color-scheme: dark)").matches;
  page.classList.toggle("dark", dark);
}
followTheme();
if (host) new MutationObserver(followTheme).observe(host.documentElement, { attributeFilter: ["class"] });

function clockOfAirflow() {
  const parts = { dateStyle: "short", timeStyle: "medium" };
  try {
    return new Intl.DateTimeFormat("sv", { ...parts, timeZone: JSON.parse(localStorage.getItem("timezone")) ?? undefined });
  } catch {
    return new Intl.DateTimeFormat("sv", parts); // Swedish has the order of ISO 8601, as Airflow does
  }
}

function localize(root) {
  const clock = clockOfAirflow();
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

let cancelling; // the id of the button whose job the message is about, until that has stopped

function say(text, about) {
  cancelling = about;
  document.getElementById("toast").textContent = text;
}

// Sections are replaced one by one, and not from under a selection, an open menu or what is being typed.
function show(fresh, asked) {
  localize(fresh);
  const selection = getSelection();
  for (const section of fresh.querySelectorAll("main > section")) {
    const old = document.getElementById(section.id);
    const focused = old.contains(document.activeElement) ? document.activeElement : null;
    const selected = !selection.isCollapsed && selection.containsNode(old, true);
    if (old.isEqualNode(section) || (focused?.matches("select, input") && asked !== "history") || (selected && !asked)) continue;
    const scrolled = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
    old.replaceWith(section);
    section.querySelectorAll(".scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
    if (focused) document.getElementById(focused.id)?.focus({ preventScroll: true });
  }
  document.body.dataset.pending = fresh.body.dataset.pending;
  if (cancelling && !document.getElementById(cancelling)) say("");
}

let timer;
let latest = 0;
let failing = false;

function plan() {
  clearTimeout(timer);
  timer = setTimeout(refresh, document.body.dataset.pending === "true" && !failing ? SOON : LATER);
}

async function refresh(asked = false) {
  const turn = ++latest;
  if (asked || !(document.hidden || document.querySelector("dialog[open]"))) {
    try {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      if (!reply.headers.get("Content-Type")?.startsWith("text/html") || reply.status >= 500 || reply.redirected) {
        throw new Error([401, 403].includes(reply.status) ? "reload the page to log in" : `HTTP ${reply.status}`);
      }
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      if (turn !== latest) return;
      show(fresh, asked);
      if (failing) say("");
      failing = false;
    } catch (error) {
      failing = true;
      say(`This page is no longer being updated: ${error.message}.`);
    }
  }
  plan();
}

function go(query, isNewStep = true) {
  const whole = outerPath + queryOf([...partOf(outer.location.search, false), ...partOf(query, true)]);
  outer.history[isNewStep ? "pushState" : "replaceState"](outer.history.state, "", whole);
  follow(true);
}

function follow(asked) {
  if (host) history.replaceState(null, "", location.pathname + wanted());
  refresh(asked);
}

function goBack() {
  if (outer.location.pathname === outerPath) follow("history");
}
outer.addEventListener("popstate", goBack);
if (host) addEventListener("pagehide", () => outer.removeEventListener("popstate", goBack));

// Airflow's frame may neither open a tab nor leave itself, so Airflow's page follows the link.
function followOutside(link, newTab) {
  const twin = Object.assign(host.createElement("a"), { href: link.href, rel: "noopener noreferrer" });
  twin.target = newTab ? "_blank" : "_self";
  twin.click();
}

function confirmCancel(button) {
  const dialog = document.getElementById("confirm");
  const job = JSON.parse(button.dataset.cancel);
  document.getElementById("question").textContent = `Cancel job ${job.job_id} (${job.name})?`;
  dialog.returnValue = "";
  dialog.onclose = async () => {
    if (dialog.returnValue !== "cancel") return;
    say(`Cancelling job ${job.job_id}...`);
    try {
      const headers = { "Content-Type": "application/json", "X-Airflow-Sky": "1" };
      const reply = await fetch(`${document.body.dataset.root}/cancel`, { method: "POST", headers, body: JSON.stringify(job) });
      const { detail } = await reply.json();
      say(reply.ok ? detail : `Job ${job.job_id} was not cancelled. ${detail}`, reply.ok && button.id);
    } catch {
      say(`Airflow did not answer. Job ${job.job_id} may not have been cancelled.`);
    }
    refresh(true);
  };
  dialog.showModal();
}

document.addEventListener("click", (event) => {
  const it = event.target.closest("a, [data-cancel], #toast");
  if (it?.matches("#toast")) say("");
  else if (it?.matches("[data-cancel]")) confirmCancel(it);
  else if (it?.matches("[data-view]")) {
    event.preventDefault();
    go(it.search);
  } else if (it && host) {
    event.preventDefault();
    followOutside(it, it.target === "_blank" || event.ctrlKey || event.metaKey);
  }
});

let typing;

document.addEventListener("input", ({ target }) => {
  const query = queryOf([...new FormData(target.form)].filter(([, value]) => value));
  clearTimeout(typing);
  if (target.matches("select")) go(query);
  else typing = setTimeout(() => go(query, !new URLSearchParams(wanted()).has("q")), 250);
});
document.addEventListener("submit", (event) => event.target.matches(".filters") && event.preventDefault());

document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("DOMContentLoaded", () => {
  localize(document);
  plan();
});
