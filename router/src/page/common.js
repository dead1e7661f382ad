// What the page's two halves share. Everything from the server becomes a text node, and never markup.

export const find = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Gives `parent` these children, changing only what differs, so that a selection survives. */
export function update(parent, children) {
  for (const [index, wanted] of children.entries()) {
    const shown = parent.childNodes[index];
    if (!shown) {
      parent.append(wanted);
    } else if (shown.nodeName !== wanted.nodeName) {
      shown.replaceWith(wanted);
    } else if (shown.nodeType === Node.TEXT_NODE) {
      if (shown.data !== wanted.data) shown.data = wanted.data;
    } else {
      for (const name of ["class", "points"].filter((name) => wanted.hasAttribute(name))) {
        shown.setAttribute(name, wanted.getAttribute(name));
      }
      shown.style.width = wanted.style.width;
      update(shown, [...wanted.childNodes]);
    }
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const setText = (selector, text) => update(find(selector), [new Text(text)]);

/** Lives in this tab's memory only. */
export const credentials = { key: "" };

/** Paths are relative, so the page works under a proxy's prefix. Rejects with the API's message and `status`. */
export async function api(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (credentials.key) headers.authorization = `Bearer ${credentials.key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

export const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

export function bytes(amount) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(amount, 1)) / 3));
  return `${+(amount / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** A bar of `[className, share]` parts. */
export function bar(parts) {
  return element("div", "bar", ...parts.map(([className, share]) => {
    const part = element("span", className);
    part.style.width = `${100 * Math.min(share || 0, 1)}%`;
    return part;
  }));
}
