// What is chosen. It is kept in the page's address, so that a link or a reload shows the same.
const headsOf = layer => state.view.sublayer === "attention" ? data.layers[state.view.stack][layer].heads : config.heads;
// Each view keeps its head, and the views of one stack share their token.
const followed = {};
function choose(changes) {
  const newHead = ["layer", "head", "mean"].some(name => name in changes);
  Object.assign(state, changes);
  state.head = Math.min(state.head, headsOf(state.layer) - 1);
  if (!("key" in changes) && hasMap()) {
    const values = weights(state.query);
    state.key = Math.max(firstKey(), values.indexOf(Math.max(...values.subarray(firstKey())), firstKey()));
  }
  state.key = Math.max(firstKey(), state.key);
  state.mean = Boolean(state.mean);
  state.view.chosen = {layer: state.layer, head: state.head, mean: state.mean};
  followed[state.view.stack] = state.query;
  if (newHead) showHead();
  showToken();
  showWalk();
  keepLabelsInSight();
  remember();
}

function showView(view, asked = {}) {
  state.view = view;
  press([...$("views").children], views.indexOf(view));
  $("queries").replaceChildren();
  $("queries").ariaLabel = view.writes ? "Follow the writing of" : "Follow";
  view.queries.forEach((text, query) => Object.assign(add($("queries"), "button", visible(text), "token"), {ariaLabel: spoken(text), onclick: () => choose({query})}));
  $("layer").replaceChildren(...range(view.layers).map(number => new Option(number)));
  for (const id of ["layer", "head"]) $(id).onchange = () => choose({[id]: Number($(id).value), mean: false});
  const sink = view.tapped && meanOver(view.heads, pair => meanOver(range(view.queries.length).slice(1), query => headWeights(view, pair, query)[0]));
  $("sink").textContent = !view.tapped ? "" : `On average ${percent(sink)} of the weight goes to the first token.` + (sink > 0.25
    ? " A row must add up to 100%, so a head with nothing to fetch rests there. Hiding that token lets the rest use the whole colour scale." : "");
  showGrid();
  showExperts();
  const [layer, head] = view.tapped ? mostTelling(view) : [0, 0];
  choose({layer, head, mean: view.tapped && view.sublayer === "cross_attention", ...view.chosen,
    query: followed[view.stack] ?? Math.min(data.followed, view.queries.length - 1), ...asked});
}

function remember() {
  if (state.isKeyHeld) return;  // Browsers ignore a page that changes its address too often.
  const {layer, head, mean, query, key} = state, kept = {view: views.indexOf(state.view), layer, head, mean: +mean, query, key, hide: +$("hide").checked};
  try {
    history.replaceState(null, "", `#${new URLSearchParams(kept)}`);
  } catch {}  // A notebook's frame has no address.
}

// A number that does not fit this page is left out.
function recall() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const fitting = counts => Object.fromEntries(Object.entries(counts)
    .filter(([name, count]) => /^\d+$/.test(asked.get(name)) && asked.get(name) < count).map(([name]) => [name, Number(asked.get(name))]));
  const view = views[fitting({view: views.length}).view ?? 0];
  $("hide").checked = (asked.get("hide") ?? (data.picture ? "1" : "0")) === "1";
  showView(view, fitting({layer: view.layers, head: Infinity, mean: view.tapped ? 2 : 0, query: view.queries.length, key: view.keys.length}));
}

function start() {
  $("model").textContent = data.model;
  $("size").textContent = `${data.parameters.toLocaleString("en")} parameters`;
  document.title = `Inside ${data.model}`;
  $("prompt").textContent = data.prompt;
  $("window").hidden = Boolean(data.picture);
  $("views").hidden = views.length < 2;
  for (const view of views) add($("views"), "button", view.name).onclick = () => showView(view);
  for (const id of ["views", "queries", "grid"]) moveWithArrows($(id));
  $("mean").onclick = () => choose({mean: !state.mean});
  const redraw = () => { showGrid(); choose({mean: state.mean, key: state.key}); };
  $("hide").onchange = redraw;
  matchMedia("(prefers-color-scheme: dark)").onchange = () => { for (const name in colours) delete colours[name]; redraw(); };
  listenToMap();
  addEventListener("keydown", event => { state.isKeyHeld = event.repeat; }, true);
  for (const type of ["keyup", "blur"]) addEventListener(type, () => { state.isKeyHeld = false; remember(); });
  let width = innerWidth;  // Scrolling on a phone changes the height, which must not move the map.
  addEventListener("resize", () => { if (width !== (width = innerWidth)) { showHead(); showToken(); } fillMap(); keepLabelsInSight(); });
  addEventListener("hashchange", recall);
  recall();
}
