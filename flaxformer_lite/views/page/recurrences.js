// The walk through a layer that carries a state from token to token, in place of attention.
function walkDelta(view, tap, h, query) {
  const {heads, key_heads} = thisLayer(), head = Math.min(state.head, heads - 1), shared = Math.floor(head / (heads / key_heads));
  const mixed = name => `silu(convolution(${linear(h, name)}))`, size = rounded(thisLayer().scale);
  let numbers = step("Query, key and value", `q = unit(${mixed("query")}) × ${size},  k = unit(${mixed("key")}),  v = ${mixed("value")}`,
    `Each mixes this token with the ${config.convolution_size - 1} before it. A key has the length 1, so no write can make the memory grow without bound. This is head ${head}.`);
  for (const [name, last, each] of [["q", "queries", shared], ["k", "keys", shared], ["v", "values", head]]) vector(numbers, name, row(`${tap}.${last}`, each, query));
  numbers = step("How much to keep and to write", `α = exp(−rate × softplus(${linear(h, "decay")} + offset)),  β = sigmoid(${linear(h, "strength")})`,
    "Each token chooses both for itself.");
  table(numbers, ["token", "α", "β"], range(query + 1).slice(-16).map(place =>
    [visible(view.queries[place]), percent(Math.exp(row(`${tap}.log_decay`, head, place)[0])), percent(row(`${tap}.strength`, head, place)[0])]));
  if (query >= 16) add(numbers, "p", `These are the last 16 of ${query + 1} tokens.`, "note");
  numbers = step("Forget, write and read", "S = α × S,  S = S + β × kᵀ (v − k S),  head = q S",
    "The matrix S is all that this head remembers. At each token it fades by α. Then the share β of what it recalls for k is replaced by v, and the query reads it.");
  vector(numbers, "head", row(`${tap}.heads`, head, query));
  return step("The heads joined", `head = rms_norm(head),  ${updateIs(linear(`(${joined(heads)} ⊙ silu(${linear(h, "gate")}))`, "output"))}`,
    "Each head is brought to a steady size, a gate chooses how much of each channel passes, and one matrix mixes them.");
}

function walkConvolution(view, tap, h, query) {
  const numbers = step("Gated convolution", `hidden = (${linear(h, "gate")}) ⊙ convolution((${linear(h, "input_gate")}) ⊙ (${linear(h, "value")})),  ${updateIs(linear("hidden", "output"))}`,
    `Each channel is a weighted sum over the last ${config.convolution_size} tokens. One gate chooses what each token offers, and the other what this token takes.`);
  vector(numbers, "hidden", row(`${tap}.hidden`, query));
  return numbers;
}

function walkOwnMixer(view, tap, h) {
  return step("Your mixer", updateIs(`your_mixer(${h}, state)`), "The state holds what it remembers of earlier tokens.");
}

function walkRecurrence(view, query) {
  const tap = view.tap(state.layer), walk = {delta: walkDelta, convolution: walkConvolution, own: walkOwnMixer}[view.mixer(state.layer)];
  walkNorm(tap, query);
  vector(walk(view, tap, inputName(tap), query), "update", row(`${tap}.output`, query));
  walkResidual("mixing", row(`${tap}.stream`, query));
}
