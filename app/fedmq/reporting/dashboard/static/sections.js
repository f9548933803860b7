// The parts of a page. Each has a `node`, and a `show` that takes the latest figures.

const STATUS_TONES = { training: "green", waiting: "skipped" };

const DEVICE_COLUMNS = [
  { key: "display_name", title: "Device", kind: "text", fill: (node, { name }) => (node.title = name) },
  { key: "site_text", title: "Site", kind: "text", optional: true, format: orDash(String) },
  {
    key: "status_text",
    title: "Status",
    kind: "text",
    fill(node, { status }) {
      node.className = "dot";
      node.style.setProperty("--dot", `var(--${STATUS_TONES[status] ?? status})`);
    },
  },
  { key: "speed", title: "Link", format: orDash((speed) => `${size(speed)}/s`) },
  { key: "cpu", title: "CPU", format: orDash((share) => `${Math.round(100 * share)}%`) },
  { key: "battery", title: "Battery", format: orDash((charge) => `${Math.round(charge)}%`) },
  { key: "temperature", title: "Temp.", format: orDash((heat) => `${Math.round(heat)} °C`) },
  { key: "updates", title: "Updates", format: whole },
  { key: "gain", title: "ΔQ", format: fixed(2) },
  { key: "pay", title: "Pay", format: fixed(2) },
  { key: "payoff", title: "Payoff", format: fixed(2) },
  { key: "epsilon", title: "ε spent", format: fixed(2), optional: true },
  { key: "simulated_epsilon", title: "Simulated ε", format: fixed(2), optional: true },
  { key: "not_accepted", title: "Not accepted", kind: "text" },
  { key: "why", title: "Note", kind: "prose" },
];

const siteText = ({ site, members }) => (members ? `${site}, of ${whole(members)} devices` : site);

function statusText({ status, offline_since: time, offline_since_round: round }) {
  if (status !== "offline" || !(time || round)) return status;
  return `offline since ${time ? clockTime(time) : `round ${whole(round)}`}`;
}

function devicesText(run) {
  const { device_accuracy: mean, worst_device: name, worst_accuracy: worst } = run.rounds.at(-1);
  if (mean == null) return "";
  return `On the devices' held-out data: ${scored(run, mean)}. The worst is ${name}, at ${scored(run, worst)}.`;
}

// The runs of one metric. Real and simulated seconds are never drawn on one axis.
function accuracySection({ named = false } = {}) {
  let [against, runs] = ["rounds", []];
  const chart = el("div.chart");
  const buttons = ["rounds", "real", "simulated", "bytes"].map((value) =>
    el("button", { value, onclick: () => ((against = value), show(runs)) }, value),
  );
  const none = el("p.notice", {}, "The aggregator has no validation data, and no device has sent a score.");
  const onDevices = el("p.faint.footnote");
  const node = card("", [el("div.switch", {}, ...buttons)], chart, none, onDevices);

  function show(latest) {
    runs = latest;
    const clocks = new Set(column(runs, "clock"));
    const runsOn = (axis) => runs.filter((run) => ["rounds", "bytes", run.clock].includes(axis));
    if (!runsOn(against).length) against = "rounds";
    setText(node.querySelector("h2"), `Validation ${runs[0].metric}`);
    none.hidden = runs.some((run) => run.rounds.at(-1).accuracy != null);
    chart.hidden = !none.hidden;
    setText(onDevices, runs.length === 1 ? devicesText(runs[0]) : "");
    for (const button of buttons) {
      button.hidden = !runsOn(button.value).length;
      button.ariaPressed = button.value === against;
      if (clocks.has(button.value)) setText(button, clocks.size > 1 ? `${button.value} time` : "time");
    }
    if (none.hidden) drawAccuracy(chart, runsOn(against), against, named);
  }

  return { node, show };
}

function chartSection(title, drawRounds) {
  const chart = el("div.chart");
  return { node: card(title, [], chart), show: (run) => drawRounds(chart, run.rounds) };
}

function changesSection() {
  const table = sortableTable([
    { key: "round", title: "Round", format: whole },
    { key: "moves", title: "From then on", kind: "phrase" },
    { key: "reason", title: "Because", kind: "phrase" },
  ]);
  const move = (change) =>
    `${WEIGHTS[change.weight] ?? change.weight.replace("_", " ")} ${change.new > change.old ? "↑" : "↓"} ${change.new.toFixed(2)}`
      .replaceAll(" ", "\u00a0");

  function rowOf({ round, changes }) {
    const reasons = new Set(changes.flatMap((change) => change.reasons));
    return { round, moves: changes.map(move).join(", "), reason: [...reasons].join("; ") };
  }

  table.node.classList.add("short");
  return {
    node: card("Why the weights changed", [], table.node),
    show: ({ rounds }) => table.show(rounds.filter((row) => row.changes.length).map(rowOf).reverse()),
  };
}

function devicesSection(open) {
  let devices = [];
  const table = sortableTable(DEVICE_COLUMNS, { open });
  const asOf = el("p.faint.footnote");
  const search = el("input", { type: "search", placeholder: "Name, status or verdict", ariaLabel: "Filter" });

  function filter() {
    const wanted = search.value.trim().toLowerCase();
    const textOf = (d) => [d.name, d.display_name, d.site, d.status_text, d.not_accepted, d.why].join(" ");
    table.show(devices.filter((device) => textOf(device).toLowerCase().includes(wanted)));
  }

  search.oninput = filter;
  table.node.classList.add("sticky");
  return {
    node: card("Devices", [search], table.node, asOf),
    show(run) {
      devices = run.devices.map((device) => ({ ...device, status_text: statusText(device), site_text: siteText(device) }));
      setText(asOf, run.live ? "" : "Status is as of the last round.");
      filter();
    },
  };
}

// The sections that show one run's rounds. Accuracy is apart, since several runs can share it.
function roundSections(open) {
  const map = participationMap(open);
  map.node.classList.add("wide");
  return [
    chartSection("Load per round", drawLoad),
    chartSection("Reward weights", drawWeights),
    changesSection(),
    map,
  ];
}
