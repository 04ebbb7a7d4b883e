// The chosen model: its state, its service levels and its replicas.

import { actionButton } from "./actions.js";
import { byId, h, note, prose, show, table } from "./dom.js";
import { count, number, percent, sentence, span, tone } from "./format.js";

const ATTENTION = ["bad", "warn", "busy", "quiet", "good"];

const readyCount = (model) => model.replicas.filter(({ state }) => state === "ready").length;

export const inTrouble = ({ state }) => state === "suspect" || tone(state) === "bad";

export function condition(model) {
  if (!readyCount(model) && model.desired > 0) return "bad";
  return model.replicas.some(inTrouble) ? "warn" : "good";
}

export function showModels(models, chosen) {
  const link = ([name, model]) =>
    h(
      "a",
      {
        href: `#${encodeURIComponent(name)}`,
        class: condition(model),
        "aria-current": name === chosen && "page",
      },
      h("span", { class: "dot" }),
      name,
    );
  const entries = Object.entries(models);
  show(byId("models"), entries.length > 1 && entries.map(link));
}

export function showModel(name, model, figures) {
  const fleet = `${readyCount(model)} ready of ${model.desired} wanted · ${number(model.queued)} queued`;
  const [label, route] = model.paused ? ["Resume", "resume"] : ["Pause", "pause"];
  show(
    byId("model"),
    h("h2", { id: "model-name" }, name),
    h("span", { class: "muted" }, [model.scale && fleet, model.hosted].filter(Boolean).join(" · ")),
    model.paused && h("span", { class: "pill warn", "data-key": "paused" }, "paused"),
    model.scale && actionButton(label, name, route, { model: name }),
  );
  show(byId("figures"), figures && tiles(figures));
  show(
    byId("replicas"),
    model.replicas.length > 0 && replicas(name, model.replicas),
    model.scale && note(`Scaling: ${sentence(model.scale.reason)}`),
  );
}

function tiles(f) {
  const tile = (label, value, detail, alarming) =>
    h(
      "div",
      { class: alarming && "bad" },
      h("dt", {}, label),
      h("dd", {}, h("b", {}, value), h("small", {}, detail)),
    );
  const times = (label, seen) => tile(label, span(seen?.mean_s), seen ? `worst ${span(seen.worst_s)}` : "");
  const causes = Object.entries(f.restarts);
  const [restarts, atPeak] = [
    causes.reduce((sum, [, times]) => sum + times, 0),
    f.gpu_hours + f.gpu_hours_saved,
  ];
  const missed = f.availability !== null && f.availability < f.objective;
  return [
    tile(
      "Availability",
      percent(f.availability),
      `${number(f.failed)} of ${number(f.answered + f.failed)} failed`,
      missed,
    ),
    tile(
      "Error budget left",
      percent(f.error_budget_left, 0),
      `30 days at ${percent(f.objective, 3)}`,
      f.error_budget_left < 0,
    ),
    tile("On time", percent(f.on_time, 1), "within 2 s"),
    tile(
      "GPU-hours saved",
      number(f.gpu_hours_saved, atPeak < 1 ? 3 : 1),
      atPeak ? `${percent(f.gpu_hours_saved / atPeak, 0)} of peak` : "",
    ),
    tile(
      "Answers rescued",
      number(f.answers_rescued),
      `${f.answers_lost ? number(f.answers_lost) : "none"} lost`,
      f.answers_lost > 0,
    ),
    times("Time to detect", f.time_to_detect),
    times("Time to recover", f.time_to_recover),
    tile(
      "Restarts",
      number(restarts),
      causes.map(([cause, times]) => `${cause.replace("_", " ")}: ${times}`).join(", "),
    ),
  ];
}

function replicas(model, all) {
  // In a large fleet, the ones that need a look come first. In a small one, rows keep their places.
  const rank = ({ state }) => (all.length > 12 ? ATTENTION.indexOf(tone(state)) : 0);
  const row = (replica) => ({
    key: replica.id,
    cells: [
      h("b", { class: "name", title: [replica.url, replica.node].filter(Boolean).join(" on ") }, replica.id),
      h("span", { class: `pill ${tone(replica.state)}` }, replica.state),
      h(
        "span",
        {},
        prose(replica.reason),
        " ",
        h("small", {}, `· ${span(Math.max(1, Math.round(replica.state_for_s)))} ago`),
      ),
      `${replica.inflight} / ${replica.slots}`,
      number(replica.restarts),
      h("div", { class: "buttons" }, buttons(model, replica)),
    ],
  });
  const rows = all.toSorted((one, other) => rank(one) - rank(other)).map(row);
  return table([count(all.length, "replica"), "State", "Reason", "#In flight", "#Restarts", ""], rows);
}

function buttons(model, { id, state }) {
  const button = (label) => actionButton(label, id, label.toLowerCase(), { model, replica: id });
  return [
    button(["draining", "quarantined", "down"].includes(state) ? "Release" : "Drain"),
    button("Restart"),
  ];
}
