// What outlives a reload. Each tab keeps its own, and a new tab starts from the latest that any tab saved.

// Several servers may share an origin, each under its own root.
const PREFIX = `hotseat:${new URL("..", import.meta.url).pathname}`;

export function load(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function save(name, value, { forTabOnly = false } = {}) {
  try {
    if (forTabOnly) localStorage.removeItem(PREFIX + name);
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    if (!forTabOnly) localStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    // Storage is blocked or full. The page works without it.
  }
}
