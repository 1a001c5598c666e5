// Asks for an API key.

import { html, Problem, useState } from "./ui.js";

// No header can hold such a character, and no key has one.
const STRANGE = /[^\x20-\x7e]/u;

export function SignIn({ problem, onKey }) {
  const [slip, setSlip] = useState("");
  function submit(event) {
    event.preventDefault();
    const secret = event.target.elements.key.value.trim();
    const code = secret.match(STRANGE)?.[0].codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    setSlip(code ? `This key has a curly quote, an invisible character or the like in it (U+${code}). Copy it again, alone.` : "");
    event.target.reset();
    if (!code) onKey(secret);
  }
  return html`
    <form id="sign-in" class="card" onSubmit=${submit}>
      <label>This server needs an API key <input name="key" type="password" autocomplete="off" required autofocus /></label>
      <button>Sign in</button>
      <${Problem} text=${slip || problem} />
    </form>`;
}
