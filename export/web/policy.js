// An exported policy with its memory, on onnxruntime-web's WebAssembly backend.
//
//     const policy = await Policy.load("bundle/policy.onnx");
//     const { action } = await policy.step({ obs });
//     policy.reset(); // when the episode ends
import * as ort from "onnxruntime-web/wasm";

// A policy is too small to gain from threads, which would also need a cross-origin isolated page.
ort.env.wasm.numThreads = 1;

export const ARRAY_TYPES = {
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  bool: Uint8Array,
};

export class Policy {
  /** `model` is the URL or the bytes of policy.onnx, and `batch` the number of environments. */
  static async load(model, batch = 1) {
    return new Policy(await ort.InferenceSession.create(model), batch);
  }

  constructor(session, batch) {
    this.session = session;
    this.batch = batch;
    this.inputs = session.inputMetadata.map(({ name, type, shape }) => ({
      name,
      type,
      shape: [batch, ...shape.slice(1)],
    }));
    const state = this.inputs.find(({ name }) => name === "state");
    this.state = state && new Float32Array(batch * state.shape[1]);
  }

  /**
   * Takes every input port but `state` as a flat array, row after row. Returns the outputs by name, as flat typed
   * arrays. Discrete actions are BigInts: use Number(action[0]).
   */
  async step(inputs) {
    const feed = {};
    for (const { name, type, shape } of this.inputs) {
      const values = name === "state" ? this.state : inputs[name];
      if (!values) throw new Error(`the input ${name} is missing`);
      const Typed = ARRAY_TYPES[type];
      const data = values instanceof Typed ? values : Typed.from(values, type === "int64" ? BigInt : Number);
      feed[name] = new ort.Tensor(type, data, shape);
    }
    const made = await this.session.run(feed);
    this.state?.set(made.next_state.data);
    return Object.fromEntries(Object.entries(made).map(([name, tensor]) => [name, tensor.data]));
  }

  /** A row of zeros in `state` starts an episode. Without a row, every environment starts one. */
  reset(row) {
    if (!this.state) return;
    const width = this.state.length / this.batch;
    if (row === undefined) this.state.fill(0);
    else this.state.fill(0, row * width, (row + 1) * width);
  }

  release() {
    return this.session.release();
  }
}
