// The top of the page: what broke, why Tidegate thinks so, and what it did.

import { byId, h, prose, show } from "./dom.js";
import { clock, count, sentence } from "./format.js";
import { gpuTroubles } from "./gpus.js";
import { condition, inTrouble } from "./model.js";

const RECENT_ALERT_S = 900;
const MOST_TROUBLES = 5;

export function showHeadline(status, report, events, now) {
  const open = report.incidents.filter((story) => story.outcome === "open");
  const [first, ...others] = troubles(status, open, report.models);
  const alert = events.findLast((event) => event.kind === "alert" && now - event.time < RECENT_ALERT_S);
  const story = open[0] ?? report.incidents[0];
  const also = others.slice(0, MOST_TROUBLES).map(({ text }) => text);
  if (others.length > MOST_TROUBLES) also.push(`And ${others.length - MOST_TROUBLES} more.`);
  if (alert)
    also.push(`Alert at ${clock(alert.time)}: ${[alert.replica, alert.reason].filter(Boolean).join(": ")}`);

  const section = byId("headline");
  section.className = `card headline ${first?.tone ?? "good"}`;
  show(
    section,
    h("h2", {}, h("span", { class: "dot" }), h("span", {}, prose(first?.text ?? allWell(status)))),
    also.length > 0 &&
      h(
        "ul",
        {},
        also.map((text) => h("li", {}, prose(text))),
      ),
    story ? answers(story) : h("p", { class: "muted" }, "No replica has failed in this time."),
  );
  document.title = first ? `(!) ${first.text} · Tidegate` : "Tidegate";
}

/** The gravest first. */
function troubles(status, open, figures) {
  const models = Object.entries(status.models);
  const problems = new Set([...status.problems, ...models.flatMap(([, model]) => model.problems)]);
  const stopped = models.filter(([, model]) => condition(model) === "bad").map(([name]) => name);
  const paused = models.filter(([, model]) => model.paused).map(([name]) => name);
  const failing = Object.entries(figures).filter(
    ([, f]) => f.availability !== null && f.availability < f.objective,
  );
  const warnings = [
    ...open.map((story) => `${story.what}, and is out of service`),
    ...untold(models, open).map(({ id, state }) => `${id} is ${state}`),
    ...failing.map(
      ([name, f]) => `${name} is under its objective: ${count(f.failed, "request")} failed in this time`,
    ),
    ...gpuTroubles(status.gpus),
    ...problems,
    ...paused.map((name) => `Scaling and restarts are paused for ${name}`),
    ...(status.draining ? ["This gateway is shutting down"] : []),
  ];
  return [
    ...stopped.map((name) => ({ tone: "bad", text: `${name} has no replica that is ready` })),
    ...warnings.map((text) => ({ tone: "warn", text })),
  ];
}

/** A gateway that came after a replica's trouble began has no story of it. */
const untold = (models, open) =>
  models.flatMap(([name, model]) =>
    model.replicas.filter(
      (replica) =>
        inTrouble(replica) && !open.some((story) => story.model === name && story.replica === replica.id),
    ),
  );

function allWell({ models }) {
  const ready = Object.values(models).flatMap((model) =>
    model.replicas.filter(({ state }) => state === "ready"),
  );
  return `All is well: ${count(Object.keys(models).length, "model")}, ${count(ready.length, "replica")} ready`;
}

function answers(story) {
  const answer = (question, text) => h("div", {}, h("dt", {}, question), h("dd", {}, text));
  return h(
    "dl",
    {},
    answer(
      story.outcome === "open" ? "What broke" : "Last incident",
      `${story.what} at ${clock(story.began_at)}.`,
    ),
    answer("What Tidegate did", story.done),
    answer("Why", sentence(story.why)),
  );
}
