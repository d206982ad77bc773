// Shows one reply as it streams. Text enters the page only as text, never as markup.

const OWN_ORIGINS = ["corrected", "bonus", "plain"];
const NUM_DRAFTER_STYLES = 4;
const drafters = []; // in the order first seen, so that each keeps its style

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function token(origin, text) {
  let style = origin;
  if (!OWN_ORIGINS.includes(origin)) {
    if (!drafters.includes(origin)) drafters.push(origin);
    style = `drafted drafter-${drafters.indexOf(origin) % NUM_DRAFTER_STYLES}`;
  }
  return Object.assign(element("span", `token ${style}`, text), { title: label(origin) });
}

function label(origin) {
  return OWN_ORIGINS.includes(origin) ? origin : `drafted by ${origin}`;
}

export class Reply {
  content = "";
  reasoning = "";
  stats = null; // the server's, once the reply has ended
  #origins = new Map();
  #numTokens = 0;
  #numPasses = 0; // after the one that gave the first token
  #firstTokenAt = null;

  constructor(title = "") {
    this.node = document.getElementById("reply").content.firstElementChild.cloneNode(true);
    this.node.ariaBusy = "true";
    this.#part("h2").textContent = title;
    this.#part(".figures").textContent = "Reading the prompt…";
  }

  get seconds() {
    return this.stats.first_token_s + this.stats.decode_s;
  }

  add(event) {
    for (const each of event.tokens) {
      for (const kind of ["reasoning", "content"].filter((name) => each[name])) {
        this[kind] += each[kind];
        this.#part(`.${kind}`).append(token(each.origin, each[kind]));
      }
      this.#origins.set(each.origin, (this.#origins.get(each.origin) ?? 0) + 1);
    }
    this.#part("details").hidden = !this.reasoning;
    this.#numTokens += event.tokens.length;
    if (this.#firstTokenAt === null) this.#firstTokenAt = performance.now();
    else this.#numPasses += 1;
    this.stats = event.stats ?? null;
    this.#showOrigins();
    this.#showFigures(event.finish_reason === "length");
  }

  /** `how` says why it has no proper end, if it has none. */
  close(how) {
    this.node.ariaBusy = "false";
    const figures = this.#part(".figures");
    if (how) figures.textContent = this.#numTokens ? `${figures.textContent} · ${how}` : how;
  }

  #showOrigins() {
    const counts = [...this.#origins].sort((a, b) => b[1] - a[1]);
    const keys = counts.map(([origin, count]) => token(origin, `${count} ${label(origin)}`));
    this.#part(".origins").replaceChildren(...keys.flatMap((key) => [key, " "]));
  }

  #showFigures(atLimit) {
    const seconds = this.stats?.decode_s ?? (performance.now() - this.#firstTokenAt) / 1000;
    const decoded = this.#numTokens - 1;
    const figures = [`${this.#numTokens} token${decoded ? "s" : ""}${atLimit ? " (the limit)" : ""}`];
    if (this.#numPasses && seconds > 0) {
      figures.push(`${(decoded / seconds).toFixed(1)} tokens/s`);
      figures.push(`${(decoded / this.#numPasses).toFixed(2)} tokens a pass`);
    }
    if (this.stats) figures.push(`${this.seconds.toFixed(2)} s`);
    this.#part(".figures").textContent = figures.map((f) => f.replaceAll(" ", "\u00a0")).join(" · ");
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}
