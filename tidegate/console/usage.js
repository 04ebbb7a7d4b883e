// What each tenant has used.

import { get } from "./api.js";
import { byId, note, show, table } from "./dom.js";
import { number } from "./format.js";

const EVERY_MS = 20_000; // it costs the gateway most, and changes least
const TIMEOUT_MS = 120_000;

let asked = { since: null, dueAt: 0 };

/** A month of many tenants takes seconds to add up, so the rest of the page does not wait for it. */
export async function refreshUsage(since) {
  if (since === asked.since && Date.now() < asked.dueAt) return;
  const mine = (asked = { since, dueAt: Infinity });
  try {
    const usage = await get("usage", { since }, TIMEOUT_MS);
    if (mine === asked) showUsage(usage);
  } catch (error) {
    if (mine === asked) show(byId("usage"), note(error.message));
  }
  mine.dueAt = Date.now() + EVERY_MS;
}

function showUsage({ usage }) {
  const row = ({ tenant, model, requests, input_tokens, output_tokens, units }) => ({
    key: `${tenant} ${model}`,
    cells: [tenant, model, number(requests), number(input_tokens), number(output_tokens), number(units, 1)],
  });
  const rows = usage.toSorted((one, other) => other.units - one.units).map(row);
  const headings = ["Tenant", "Model", "#Requests", "#Input tokens", "#Output tokens", "#Model units"];
  show(byId("usage"), rows.length ? table(headings, rows) : note("No request was answered in this time."));
}
