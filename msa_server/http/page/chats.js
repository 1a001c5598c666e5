// Conversations, kept in this browser: each for the key and the bank that it was held with.

const prefixOf = (owner, bank) => `chat/${owner}/${bank ? `${bank}/` : ""}`;

const namesUnder = (prefix) => Object.keys(localStorage).filter((name) => name.startsWith(prefix));

const idIn = (name) => Number(name.split("/").pop());

export const newChat = () => ({ id: Date.now(), turns: [] });

// The newest first.
export const keptChats = (owner, bank) =>
  namesUnder(prefixOf(owner, bank))
    .map((name) => JSON.parse(localStorage.getItem(name)))
    .filter((chat) => chat.format === 1)
    .sort((a, b) => b.id - a.id);

// Where the browser has no more room, the oldest chats make way.
export function keepChat(owner, bank, chat) {
  const own = prefixOf(owner, bank) + chat.id;
  const others = namesUnder("chat/").filter((name) => name !== own).sort((a, b) => idIn(b) - idIn(a));
  for (;;) {
    try {
      return localStorage.setItem(own, JSON.stringify({ ...chat, format: 1 }));
    } catch {
      if (!others.length) return;
      localStorage.removeItem(others.pop());
    }
  }
}

export const forgetChat = (owner, bank, chat) => localStorage.removeItem(prefixOf(owner, bank) + chat.id);

export const forgetChats = (owner, bank) => namesUnder(prefixOf(owner, bank)).forEach((name) => localStorage.removeItem(name));
