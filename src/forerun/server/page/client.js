// Talks to the server that this page came from. Addresses are relative, so a proxy may add a prefix.

export class KeyError extends Error {}

export class Client {
  key = ""; // kept nowhere else, so it goes with the tab

  async modelName() {
    const response = await this.#fetch("models", {});
    return (await response.json()).data[0].id;
  }

  /** Yields an event for each pass of the model. The last has `stats`. */
  async *reply(request, signal) {
    const body = JSON.stringify(request);
    const response = await this.#fetch("page/reply", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const lines = (unfinished + read.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Error(event.error.message);
        yield event;
        if (event.stats) return;
      }
    }
    throw new Error("The server closed the connection before the reply ended.");
  }

  async #fetch(path, options) {
    if (!/^[!-~]*$/.test(this.key)) {
      throw new KeyError("That key is wrong: a key is ASCII, without spaces.");
    }
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers["X-Api-Key"] = this.key; // a proxy may use Authorization for its own login
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.status === 401) {
      throw new KeyError(this.key ? "That key is wrong." : "This server asks for an API key.");
    }
    if (!response.ok) {
      const answer = await response.json().catch(() => null);
      throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
    }
    return response;
  }
}
