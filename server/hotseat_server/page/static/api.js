// Requests to the server that this page came from.

const ROOT = new URL("..", import.meta.url);
// The second header tells the server that the request is its own page's, where a proxy hides the page's host.
const POST_HEADERS = { "content-type": "application/json", "x-hotseat-page": "1" };

export class ApiError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export class Api {
  key = "";

  async json(path, options) {
    return (await this.#send(path, options)).json();
  }

  /** The chunks of an OpenAI stream. */
  async *events(path, options) {
    const response = await this.#send(path, options);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const broken = new ApiError("The connection broke before the answer was complete.");
    let rest = "";
    while (true) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw broken;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line.startsWith("data: [DONE]")) return;
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new ApiError(event.error.message, event.error);
        yield event;
      }
    }
  }

  async #send(path, { body, signal } = {}) {
    // A header holds bytes, and the server compares them with the key's UTF-8 bytes.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    // Authorization is left to a proxy that has its own login.
    const headers = { ...(key && { "x-api-key": key }), ...(body && POST_HEADERS) };
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal, cache: "no-store" };
    const response = await fetch(new URL(path, ROOT), options).catch(() => {
      throw new ApiError("The server cannot be reached.");
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const { status } = response;
    throw new ApiError(error?.message ?? `The server answered with status ${status}.`, { status, code: error?.code });
  }
}
