// The first view's choice of a rule, its fields and its caption. All of them come from the server's policy.

import { element } from "./draw.js";

const FIELDS = {
  rate: "Rate", burst: "Burst", warm_up: "Warm-up", concurrency: "Slots", max_wait: "Longest wait", max_queue: "Queue",
};
const ALGORITHMS = {
  "token-bucket": rule => rule.warm_up
    ? `A token bucket that warms up to ${rule.rate} over ${rule.warm_up}.`
    : `A token bucket of ${rule.rate}${rule.burst ? `, with a burst of ${rule.burst}` : ""}.`,
  "leaky-bucket": rule => `A leaky bucket: an even ${rule.rate}, with no burst.`,
  "fixed-window": rule => `A fixed window of ${rule.rate}.`,
  "sliding-window": rule => `A sliding window of ${rule.rate}, counted in cells.`,
  "sliding-log": rule => `A sliding log of exactly ${rule.rate}.`,
};
// The bundled policy's rule that shows passes, waits and refusals in one burst.
const FIRST_CHOICE = "waiting-bucket";
// For a route's `{ms}`, which is how long the example server takes to answer.
const WORK_MS = 600;

let rules = [];

export const chosenRule = () => rules.find(rule => rule.name === element("rule").value);
const algorithmOf = rule => rule.algorithm ?? "token-bucket";

// The numbers that differ from the policy's, as text.
export function changes() {
  const fields = [...element("numbers").querySelectorAll("input")].map(input => [input.name, input.value.trim()]);
  return Object.fromEntries(fields.filter(([name, value]) => value !== String(chosenRule()[name] ?? "")));
}

// A request that the chosen rule applies to, with the client's name for its route's parameters.
export function target() {
  const route = [chosenRule().route ?? "/"].flat().at(-1).trim().split(/\s+/);
  const value = parameter => parameter === "{ms}" ? WORK_MS : encodeURIComponent(element("name").value);
  const path = route.at(-1).replace(/^\*$/, "/").replace(/\{.*?\}/g, value);
  return { method: route.length > 1 ? route[0].toUpperCase() : "GET", path };
}

function describe() {
  const changed = changes(), rule = { ...chosenRule(), ...changed };
  const limit = "concurrency" in rule ? `${rule.concurrency} requests at once.` : ALGORITHMS[algorithmOf(rule)]?.(rule) ?? `${rule.rate}.`;
  const bounds = (rule.max_wait ? ` up to ${rule.max_wait}` : "") + (rule.max_queue ? ` in a queue of ${rule.max_queue}` : "");
  const isTrial = Object.keys(changed).length > 0;
  const source = isTrial ? "With your numbers, and nothing else of the policy" : "In the server's policy";
  const doubt = rule.has_more && !isTrial ? " The rule has more settings, which may change what you see." : "";
  element("about").textContent = `${source}: ${limit} The rest ${bounds ? `wait${bounds}` : "are refused"}.${doubt}`;
}

export function showChosenRule() {
  const rule = chosenRule();
  element("numbers").replaceChildren();
  element("burst").disabled = element("steady").disabled = !rule;
  if (!rule) {
    element("about").textContent = "The server's policy has no rule with a rate or a fixed number of slots.";
    return;
  }
  const hasBurst = rule.rate && algorithmOf(rule) === "token-bucket" && !rule.warm_up;
  for (const [name, text] of Object.entries(FIELDS)) {
    if (!(name in rule) && !(name === "burst" && hasBurst)) continue;
    const label = element("number").content.firstElementChild.cloneNode(true);
    label.querySelector("span").textContent = text;
    Object.assign(label.querySelector("input"), { name, value: rule[name] ?? "", oninput: describe });
    element("numbers").append(label);
  }
  describe();
}

// Keeps the visitor's numbers unless the policy has changed.
export function setRules(latest) {
  if (element("about").textContent && JSON.stringify(latest) === JSON.stringify(rules)) return;
  const chosen = element("rule").value || FIRST_CHOICE;
  rules = latest;
  element("rule").replaceChildren(...rules.map(({ name }) => new Option(name, name, false, name === chosen)));
  showChosenRule();
}
