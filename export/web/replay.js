// Runs the recorded episodes of a bundle in the browser that will serve it.
import { readNpz } from "./npz.js";
import { Policy } from "./policy.js";

export class Mismatch extends Error {}

/** True for each row whose answer is certain. At a near-tie of the two best choices, either is right. */
function certainRows(spec, recorded) {
  const certain = Array.from(recorded("excused"), (excused) => !excused);
  if (!spec.choices.length || !spec.scores) return certain;
  const [scores, bounds, mask] = ["scores", "bound.scores", "mask"].map(recorded);
  let end = 0;
  for (const row of certain.keys()) {
    for (const size of spec.choices) {
      const start = end;
      end += size;
      const allowed = scores.slice(start, end).filter((_, index) => !mask || mask[start + index]);
      const [best, second] = allowed.sort().reverse();
      if (best - second <= 2 * bounds[start % bounds.length]) certain[row] = false;
    }
  }
  return certain;
}

function compare(step, name, found, wanted, rows, bounds) {
  if (found.length !== wanted?.length) throw new Error(`vectors.npz does not fit ${name}`);
  const width = found.length / rows.length;
  found.forEach((value, index) => {
    const [row, element] = [Math.floor(index / width), index % width];
    if (rows[row] && !(Math.abs(Number(value) - Number(wanted[index])) <= (bounds?.[element] ?? 0))) {
      throw new Mismatch(`step ${step}, row ${row}: ${name}[${element}] is ${value}, and should be ${wanted[index]}`);
    }
  });
}

/** `read(name)` gives a file of the bundle as a Blob. Returns how many rows were judged. */
export async function replay(read) {
  const spec = JSON.parse(await read("manifest.json").text()).step;
  const arrays = readNpz(await read("vectors.npz").arrayBuffer());
  const [steps, batch] = arrays.get("first").shape;
  const at = (step) => (name) => {
    const data = arrays.get(name)?.data;
    return data?.subarray((step * data.length) / steps, ((step + 1) * data.length) / steps);
  };

  const policy = await Policy.load(await read("policy.onnx").arrayBuffer(), batch);
  let [certain, judged] = [[], 0];
  try {
    for (let step = 0; step < steps; step++) {
      const recorded = at(step);
      recorded("first").forEach((first, row) => first && policy.reset(row));
      if (policy.state && step > 0) {
        // The carried memory and the recorded one may each be a bound from the truth.
        const bounds = at(step - 1)("bound.next_state").map((bound) => 2 * bound);
        compare(step, "state", policy.state, recorded("state"), certain, bounds);
        // Rounding grows over an episode, and the bounds are for one step.
        policy.state.set(recorded("state"));
      }
      const made = await policy.step(Object.fromEntries(policy.inputs.map(({ name }) => [name, recorded(name)])));
      certain = certainRows(spec, recorded);
      for (const [name, found] of Object.entries(made)) {
        compare(step, name, found, recorded(name), certain, recorded(`bound.${name}`));
      }
      judged += certain.filter(Boolean).length;
    }
  } finally {
    await policy.release();
  }
  if (!judged) throw new Error("no recorded step can be judged");
  return judged;
}
