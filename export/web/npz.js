// Reads a bundle's vectors.npz, whose members are stored without compression.
import { ARRAY_TYPES } from "./policy.js";

const DTYPES = { "<f4": "float32", "<f8": "float64", "<i8": "int64", "|u1": "uint8", "|b1": "bool" };
// A zip member's local header, and a version 1 .npy file's.
const ZIP = { signature: 0x04034b50, storedSize: 18, nameLength: 26, extraLength: 28, name: 30 };
const NPY = { headerLength: 8, header: 10 };

/** A Map from each array's name to its `shape` and flat `data`. */
export function readNpz(buffer) {
  const view = new DataView(buffer);
  const text = (start, length) => new TextDecoder().decode(new Uint8Array(buffer, start, length));
  const arrays = new Map();
  for (let at = 0; view.getUint32(at, true) === ZIP.signature; ) {
    const nameLength = view.getUint16(at + ZIP.nameLength, true);
    const name = text(at + ZIP.name, nameLength).replace(/\.npy$/, "");
    const start = at + ZIP.name + nameLength + view.getUint16(at + ZIP.extraLength, true);
    at = start + view.getUint32(at + ZIP.storedSize, true);

    const header = text(start + NPY.header, view.getUint16(start + NPY.headerLength, true));
    const Typed = ARRAY_TYPES[DTYPES[header.match(/'descr': '(.*?)'/)[1]]];
    const shape = header.match(/'shape': \((.*?)\)/)[1].match(/\d+/g).map(Number);
    arrays.set(name, { shape, data: new Typed(buffer.slice(start + NPY.header + header.length, at)) });
  }
  return arrays;
}
