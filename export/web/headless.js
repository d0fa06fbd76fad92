// Replays bundles through index.html in headless Chromium.
//
//     node headless.js BUNDLE...
//
// The browser is $CHROMIUM, or `chromium` on the PATH.
// Exit status: 0 if every step matches, 1 if one does not, 2 if a bundle cannot be used.
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { once } from "node:events";
import { createServer } from "node:http";
import path from "node:path";
import { chromium } from "playwright-core";

const TYPES = { ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };

async function serve(request, response) {
  // Parsing removes any "..", so only this folder is served.
  const { pathname } = new URL(request.url, "http://localhost");
  try {
    const body = await readFile(new URL(`.${pathname}`, import.meta.url));
    response.writeHead(200, { "content-type": TYPES[path.extname(pathname)] ?? "text/plain" }).end(body);
  } catch {
    response.writeHead(404).end();
  }
}

async function verdict(page, bundle) {
  const files = ["policy.onnx", "vectors.npz", "manifest.json"].map((name) => path.join(bundle, name));
  const missing = files.find((file) => !existsSync(file));
  if (missing) return `error: ${missing} is missing`;
  await page.locator("output").evaluate((output) => (output.textContent = ""));
  await page.locator("input").setInputFiles(files);
  return page.locator("output:not(:empty)").textContent({ timeout: 120_000 });
}

const bundles = process.argv.slice(2);
const onPath = process.env.PATH.split(path.delimiter).map((folder) => path.join(folder, "chromium"));
const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
if (!bundles.length || !executablePath) {
  console.error(bundles.length ? "Install chromium, or set CHROMIUM." : "usage: node headless.js BUNDLE...");
  process.exit(2);
}

const server = createServer(serve).listen(0, "127.0.0.1");
await once(server, "listening");
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
try {
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/index.html`);
  for (const bundle of bundles) {
    const text = await verdict(page, bundle);
    const status = text.startsWith("passed") ? 0 : text.startsWith("FAILED") ? 1 : 2;
    (status === 2 ? console.error : console.log)(`${bundle}: ${text}`);
    process.exitCode = Math.max(process.exitCode ?? 0, status);
  }
} finally {
  await browser.close();
  server.close();
}
