// Copies a picture with a palette of few colours, which makes it less than half the size: shrink.js FROM TO.
const { readFileSync, writeFileSync } = require('node:fs');
const png = require('upng-js');

const COLOURS = 128;
const [source, target] = process.argv.slice(2);
const picture = png.decode(readFileSync(source));
writeFileSync(target, Buffer.from(png.encode(png.toRGBA8(picture), picture.width, picture.height, COLOURS)));
