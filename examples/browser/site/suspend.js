// Lets WebAssembly sleep until one of its futures is woken. See src/blocking.rs.

export const canSuspend = "Suspending" in WebAssembly;

let resume = null;
let isWoken = false;

export function wake() {
  isWoken = true;
  resume?.();
}

async function untilWoken() {
  if (!isWoken) await new Promise((resolve) => (resume = resolve));
  isWoken = false;
}

export const sleep = canSuspend ? new WebAssembly.Suspending(untilWoken) : untilWoken;
