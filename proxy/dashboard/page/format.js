// Numbers as people read them. A missing one is a dash, never a zero.

const style = (options) => new Intl.NumberFormat("en", options).format;
const rounded = style({ maximumSignificantDigits: 3 });
const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const count = orDash(style({}));
const compact = style({ notation: "compact", maximumSignificantDigits: 3 });
export const amount = orDash((value) => compact(value < 10 ? Number(value.toPrecision(2)) : value));
export const percent = orDash(style({ style: "percent" }));

export const duration = orDash((seconds) => {
  if (seconds >= 0.9995) return `${rounded(seconds)} s`;
  return `${rounded(Math.round(seconds * 1e4) / 10)} ms`;
});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const clock = (milliseconds) => new Date(milliseconds).toLocaleTimeString("en-GB");
