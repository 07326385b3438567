"use strict";
// The server draws the pages. This keeps them fresh, and fits them into Airflow's frame.

const SOON = 1000;
const LATER = 5000;
const page = document.documentElement;
const host = window.frameElement?.ownerDocument; // Airflow's own page, unless ours was opened alone

const outer = host?.defaultView ?? window; // whose URL people see, reload and pass on
// Since 3.3, Airflow adds the frame's path to its own once the frame has loaded.
const outerView = () => outer.location.pathname.replace(/(\/plugin\/skypilot)\/.*/, "$1");
const ourView = outerView();
const OURS = ["q", "status", "dag", "pool", "user", "range", "stack", "page", "job", "sort"];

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
const messages = { cancel: "", refresh: "" };

function say(news) {
  const toast = document.getElementById("toast");
  const text = Object.values(Object.assign(messages, news)).join(" ").trim();
  if (toast.textContent !== text) toast.textContent = text; // or a screen reader says it again
}

// The API server's processes answer in turn, each from its own copy. So a reply can know less than the one before.
const furthest = new Map(); // each job's row

function isBehind(fresh, old) {
  return fresh.dataset.subject === old?.dataset.subject && fresh.dataset.progress < old?.dataset.progress;
}

function keepFurthestRows(root) {
  for (const row of root.querySelectorAll("tr[data-subject]")) {
    const before = furthest.get(row.dataset.subject);
    if (isBehind(row, before)) row.replaceWith(before.cloneNode(true));
    else furthest.set(row.dataset.subject, row.cloneNode(true));
  }
}

// The fields are never replaced, since one may be in use.
function showFilters(fresh) {
  for (const { id, options } of fresh.querySelectorAll("select")) {
    const menu = document.getElementById(id);
    const values = [...options].map((option) => option.value);
    for (const option of [...menu.options]) if (!values.includes(option.value) && !option.selected) option.remove();
    [...options].forEach((option, index) => {
      if (![...menu.options].some((it) => it.value === option.value)) menu.add(new Option(option.text, option.value), index);
    });
  }
}

function fillFilters() {
  const query = new URLSearchParams(wanted());
  for (const field of document.querySelector(".filters")?.elements ?? []) {
    const value = query.get(field.name) ?? "";
    if (field.options && ![...field.options].some((it) => it.value === value)) field.add(new Option(value));
    if (field.value !== value) field.value = value;
  }
}

// Sections are replaced one by one, and not from under a selection.
function show(fresh, asked) {
  localize(fresh);
  keepFurthestRows(fresh);
  const [main, freshMain] = [document, fresh].map((it) => it.querySelector("main"));
  const behind = !asked && (isBehind(freshMain, main) || "asking" in freshMain.dataset);
  if (!behind) {
    Object.assign(main.dataset, { subject: "", progress: "" }, freshMain.dataset);
    showFilters(fresh);
  }
  const selection = getSelection();
  for (const section of fresh.querySelectorAll(behind ? "#notice" : "main > section:not(#filters)")) {
    const old = document.getElementById(section.id);
    const focused = old.contains(document.activeElement) ? document.activeElement : null;
    const selected = !selection.isCollapsed && selection.containsNode(old, true);
    if (old.isEqualNode(section) || (selected && !asked)) continue;
    const scrolled = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
    old.replaceWith(section);
    section.querySelectorAll(".scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
    if (focused) document.getElementById(focused.id)?.focus({ preventScroll: true });
  }
  document.body.dataset.pending = fresh.body.dataset.pending;
  if (cancelling && !document.getElementById(cancelling)) say({ cancel: "" });
}

let timer;
let latest = 0;

function plan() {
  clearTimeout(timer);
  timer = setTimeout(refresh, document.body.dataset.pending === "true" && !messages.refresh ? SOON : LATER);
}

async function refresh(asked = false) {
  const turn = ++latest;
  clearTimeout(timer);
  if (asked || !(document.hidden || document.querySelector("dialog[open]"))) {
    try {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      if (!reply.headers.get("Content-Type")?.startsWith("text/html") || reply.status >= 500 || reply.redirected) {
        throw new Error([401, 403].includes(reply.status) ? "reload the page to log in" : `HTTP ${reply.status}`);
      }
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
      if (turn !== latest) return;
      show(fresh, asked);
      say({ refresh: "" });
    } catch (error) {
      say({ refresh: `This page is no longer being updated: ${error.message}.` });
    }
  }
  plan();
}

let typing;

function go(query, isNewStep = true) {
  const whole = outer.location.pathname + queryOf([...partOf(outer.location.search, false), ...partOf(query, true)]);
  outer.history[isNewStep ? "pushState" : "replaceState"](outer.history.state, "", whole);
  follow();
}

function follow() {
  clearTimeout(typing);
  if (host) history.replaceState(null, "", location.pathname + wanted());
  fillFilters();
  refresh(true);
}

function goBack() {
  if (outerView() === ourView) follow();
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
    cancelling = null;
    say({ cancel: `Cancelling job ${job.job_id}...` });
    try {
      const headers = { "Content-Type": "application/json", "X-Airflow-Sky": "1" };
      const request = { method: "POST", headers, body: JSON.stringify(job), redirect: "manual" }; // as to a login page
      const reply = await fetch(`${document.body.dataset.root}/cancel`, request);
      const detail = (await reply.json().catch(() => ({}))).detail ?? "";
      const outcome = reply.status < 500 ? "was not cancelled" : "may not have been cancelled";
      cancelling = reply.ok && detail && button.id;
      say({ cancel: cancelling ? detail : `Job ${job.job_id} ${outcome}. ${detail}`.replace(/[^. ]$/, "$&.") });
    } catch {
      say({ cancel: `Airflow did not answer. Job ${job.job_id} may not have been cancelled.` });
    }
    refresh(true);
  };
  dialog.showModal();
}

document.addEventListener("click", (event) => {
  const it = event.target.closest("a, [data-cancel], #toast");
  if (it?.matches("#toast")) say({ cancel: "", refresh: "" });
  else if (it?.matches("[data-cancel]")) confirmCancel(it);
  else if (it?.matches("[data-view]")) {
    event.preventDefault();
    go(it.search);
  } else if (it && host) {
    event.preventDefault();
    followOutside(it, it.target === "_blank" || event.ctrlKey || event.metaKey);
  }
});

document.addEventListener("input", ({ target }) => {
  const others = partOf(wanted(), true).filter(([name]) => ["range", "stack"].includes(name));
  const query = queryOf([...others, ...new FormData(target.form)].filter(([, value]) => value));
  clearTimeout(typing);
  if (target.matches("select")) go(query);
  else typing = setTimeout(() => go(query, !new URLSearchParams(wanted()).has("q")), 250);
});
document.addEventListener("submit", (event) => event.target.matches(".filters") && event.preventDefault());

document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("DOMContentLoaded", () => {
  localize(document);
  keepFurthestRows(document);
  plan();
});
