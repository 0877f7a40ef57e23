// One head large: a map of its weights, or a picture. Pointing reads a weight, and only a click or a key chooses.
const WHOLE_MAP = 2500;
// A column's label is turned on its side, unless its script is one that is written downwards.
const UPRIGHT = /^(##| )?[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{Emoji_Presentation}\uff00-\uffef]+$/u;

function showMap() {
  const view = state.view, first = firstKey(), map = $("map");
  map.replaceChildren();
  if (data.picture) return;
  $("most").textContent = percent(state.most = peak(view.queries.map((_, query) => weights(query))));
  state.cell = Math.max(23, Math.min(46, Math.floor(($("window").clientWidth - 110) / view.keys.length)));
  map.style.setProperty("--cell", `${state.cell}px`);
  const heading = add(add(map, "thead"), "tr"), body = add(map, "tbody");
  add(heading, "th");
  for (const text of view.keys.slice(first)) add(add(heading, "th"), "span", visible(text), UPRIGHT.test(text) ? "token upright" : "token").title = spoken(text);
  for (const text of view.queries) add(add(add(body, "tr"), "th"), "span", visible(text), "token").title = spoken(text);
  state.filled = null;
  fillMap();
}

// A large map has cells only where it is looked at, because a browser takes seconds to lay out them all.
function fillMap() {
  const {view, cell} = state, first = firstKey(), frame = $("window"), lines = $("map").tBodies[0]?.rows;
  if (!lines) return;
  const isWhole = view.keys.length * view.queries.length <= WHOLE_MAP;
  const span = (scrolled, size, count) => isWhole ? [0, count]
    : [Math.max(0, 8 * Math.floor(scrolled / cell / 8) - 8), Math.min(count, 8 * Math.ceil((scrolled + size) / cell / 8) + 8)];
  const [top, bottom] = span(frame.scrollTop, frame.clientHeight, lines.length), [left, right] = span(frame.scrollLeft, frame.clientWidth, view.keys.length - first);
  if (state.filled === (state.filled = String([top, bottom, left, right]))) return;
  [...lines].forEach((line, query) => {
    line.replaceChildren(line.firstChild);
    if (query < top || query >= bottom) return;
    if (left) add(line, "td").colSpan = left;
    const values = weights(query);
    for (let key = first + left; key < first + right; key++) {
      const isVisible = isSeen(view, state.mean ? null : state.layer, query, key);
      const node = add(line, "td", isVisible && values[key] >= 0.045 ? Math.round(100 * values[key]) : "", isVisible ? "" : "unseen");
      node.dataset.key = key;
      if (isVisible) shade(node, (node.dataset.weight = values[key]) / state.most);
    }
  });
  markChoice();
}

function markChoice() {
  $("map").querySelectorAll(".chosen, .cursor").forEach(node => node.classList.remove("chosen", "cursor"));
  const line = $("map").tBodies[0]?.rows[state.query];
  line?.classList.add("chosen");
  line?.querySelector(`[data-key="${state.key}"]`)?.classList.add("cursor");
}

const coveredOf = node => Math.max(0, $("top").getBoundingClientRect().bottom - node.getBoundingClientRect().top);
function keepLabelsInSight() {
  const frames = [...document.querySelectorAll(".scrolls")];
  frames.map(coveredOf).forEach((covered, i) => frames[i].style.setProperty("--covered", `${covered}px`));
}

// Scroll the map so that the chosen weight is in view, and not under the labels.
function revealChoice() {
  const frame = $("window"), map = $("map"), line = map.tBodies[0]?.rows[state.query];
  if (!line) return;
  const corner = map.rows[0].cells[0], column = map.rows[0].cells[1 + state.key - firstKey()];
  const nearest = (scrolled, start, size, label, room) => Math.max(start + size + 2 - room, Math.min(scrolled, start - label));
  const left = corner.offsetWidth + (state.key - firstKey()) * column.offsetWidth;
  frame.scrollLeft = nearest(frame.scrollLeft, left, column.offsetWidth, corner.offsetWidth, frame.clientWidth);
  const covered = Math.min(coveredOf(frame), frame.clientHeight - corner.offsetHeight - line.offsetHeight - 2);
  frame.scrollTop = nearest(frame.scrollTop, line.offsetTop, line.offsetHeight, corner.offsetHeight + covered, frame.clientHeight);
  fillMap();
}

const patchesAcross = () => data.picture.shape[0] / config.patch_size;

// Patches have the legend's colours. The picture lies over them in faint grey, so that blue stands for the weight alone.
function showPicture() {
  const size = data.picture.shape[0], patch = config.patch_size, side = patchesAcross(), pixels = unpacked(data.picture);
  const values = weights(state.query), blue = colourOf("blue"), ground = colourOf("ground"), image = new ImageData(size, size), zoom = Math.ceil(448 / size);
  $("most").textContent = percent(state.most = peak([values]));
  for (let i = 0; i < size * size; i++) {
    const share = values[1 + Math.floor(i / size / patch) * side + Math.floor(i % size / patch)] / state.most;
    const light = (pixels[3 * i] + pixels[3 * i + 1] + pixels[3 * i + 2]) / 3, grey = (ground[0] > 127 ? 110 * (light - 1) : 60 * light) * (1 - 0.75 * share);
    image.data.set([...blue.map((value, c) => ground[c] + (value - ground[c]) * share + grey), 255], 4 * i);
  }
  const small = Object.assign(document.createElement("canvas"), {width: size, height: size});
  small.getContext("2d").putImageData(image, 0, 0);
  const pen = Object.assign($("picture"), {width: zoom * size, height: zoom * size}).getContext("2d"), step = zoom * patch;
  Object.assign(pen, {imageSmoothingEnabled: false, lineWidth: 3});
  pen.drawImage(small, 0, 0, zoom * size, zoom * size);
  for (const [token, colour, inset] of [[state.query, `rgb(${colourOf("orange")})`, 1.5], [state.key, getComputedStyle(document.body).color, 4.5]]) {
    pen.strokeStyle = colour;
    if (token) pen.strokeRect((token - 1) % side * step + inset, Math.floor((token - 1) / side) * step + inset, step - 2 * inset, step - 2 * inset);
  }
}

// The first token has no column while it is hidden, and never a patch, so its weight stands beside the scale.
function showFirst() {
  const node = $("first"), weight = weights(state.query)[0], isHidden = firstKey() > 0;
  node.hidden = !(isHidden || data.picture);
  node.textContent = `${quoted(state.view.keys[0])}${isHidden ? " is left out of the scale, and" : ""} gets ${percent(weight)}`;
  shade(node, isHidden ? 0 : weight / state.most);
}

function showHead() {
  const view = state.view, pair = [state.layer, state.head];
  const buttons = [...$("grid").querySelectorAll("button")], place = String(view.weighs(state.layer) ? pair : state.layer);
  $("legend").hidden = !hasMap();
  $("picture").hidden = !(data.picture && hasMap());
  $("hide").parentNode.parentNode.hidden = !view.tapped;
  press(buttons, state.mean ? -1 : buttons.findIndex(button => button.dataset.place === place));
  $("mean").setAttribute("aria-pressed", state.mean);
  if (!hasMap()) {
    const [, title, about] = MIXERS[view.mixer(state.layer)];
    $("title").textContent = title;
    $("about").textContent = `${about} What goes in and comes out of layer ${state.layer} is below.`;
    return $("map").replaceChildren();
  }
  const role = !state.mean && roleOf(view, pair);
  $("title").textContent = state.mean ? "The mean of all heads" : `Layer ${state.layer}, head ${state.head}${role ? `: ${ROLES[role[0]][1]}` : ""}`;
  $("about").textContent = data.picture ? "The bluer a patch, the more weight the chosen token gives it. Point at a patch, tap it or use the arrow keys to read its weight. "
      + "Click it, tap it again or press Enter to follow it."
    : `Each row is the token ${view.writes ? "being written" : "that looks"}, and shares 100% among the tokens it looks at, which are the columns.`
      + (role ? aboutRole(role, view, pair) : "");
  showMap();
}

const within = (value, least, count) => Math.max(least, Math.min(value, count - 1));
// The weight at a point of the window. A row's label has a query and no key.
function placeAt(x, y) {
  const node = document.elementFromPoint(x, y), line = node?.closest("#map tbody tr");
  if (line) return {query: line.sectionRowIndex, ...node.dataset.key && {key: Number(node.dataset.key)}};
  if (node !== $("picture")) return null;
  const box = node.getBoundingClientRect(), side = patchesAcross(), along = offset => within(Math.floor(side * offset / box.width), 0, side);
  return {query: state.query, key: 1 + along(y - box.top) * side + along(x - box.left)};
}

// The readout has the weight under the mouse, and otherwise the chosen one.
function read() {
  const view = state.view, pointed = state.pointer && placeAt(...state.pointer), {query, key} = pointed?.key === undefined ? state : pointed;
  const text = hasMap() ? `${view.writes ? "Writing " : ""}${quoted(view.queries[query])} gives ${quoted(view.keys[key])} ${percent(weights(query)[key])}` : "";
  if ($("readout").textContent !== text) $("readout").textContent = text;
}

function showToken() {
  const strip = $("queries"), button = strip.children[state.query];
  press([...strip.children], state.query);
  strip.scrollTop = Math.max(button.offsetTop + button.offsetHeight + 3 - strip.clientHeight, Math.min(strip.scrollTop, button.offsetTop - 3));
  $("pinned").textContent = `Following ${state.view.writes ? "the writing of " : ""}${quoted(state.view.queries[state.query])}`;
  state.pointer = null;
  read();
  if (!hasMap()) return;
  if (data.picture) showPicture();
  showFirst();
  revealChoice();
  markChoice();
}

function listenToMap() {
  const onArrow = move => event => {
    const [down, right] = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key] ?? [];
    if (down === undefined) return;
    event.preventDefault();
    choose(move(down, right));
    $("map").querySelector(".cursor")?.scrollIntoView({block: "nearest", inline: "nearest"});
  };
  addEventListener("scroll", () => { keepLabelsInSight(); fillMap(); read(); }, true);
  for (const node of [$("map"), $("picture")]) {
    node.onpointermove = event => { state.pointer = event.pointerType === "touch" ? null : [event.clientX, event.clientY]; read(); };
    node.onpointerleave = () => { state.pointer = null; read(); };
  }
  $("map").onclick = event => { const place = placeAt(event.clientX, event.clientY); if (place) choose(place); };
  $("map").onkeydown = onArrow((down, right) =>
    ({query: within(state.query + down, 0, state.view.queries.length), key: within(state.key + right, firstKey(), state.view.keys.length)}));
  // A finger cannot point without pressing, so its first tap only reads.
  $("picture").onpointerup = event => {
    const key = placeAt(event.clientX, event.clientY)?.key;
    if (key && !event.button) choose(event.pointerType === "touch" && key !== state.key ? {key} : {query: key});
  };
  const moveOverPatches = onArrow((down, right) => {
    const side = patchesAcross(), place = state.key - 1;
    return {key: state.key ? 1 + within(Math.floor(place / side) + down, 0, side) * side + within(place % side + right, 0, side) : 1};
  });
  $("picture").onkeydown = event => event.key === "Enter" ? choose({query: state.key}) : moveOverPatches(event);
}
