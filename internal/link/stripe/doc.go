// Package stripe joins several rails into one link.
//
// The first rail carries the connection's frames and credits, as it would by itself.
// Further rails carry only WRITEs and READs: the chains that may be reordered, and the
// bodies that have a place. So the layers above see one link, with one key to any memory.
//
//   - A [Link] chooses a rail for each piece, and reports transfers in the order of their start.
//   - A key opens memory on one rail only. A further rail gets an alias of it when the
//     initiator first asks, and until then the first rail carries the bytes.
//   - A Placed frame goes on the first rail once its bytes are known to have landed.
//   - A further rail that fails is stopped at both ends. Only then does the first rail
//     repeat what it had under way, so no late WRITE can follow.
//   - The end of the first rail is the end of them all.
//
// The two ends speak of this in notes, which are frames on the rails themselves. Each
// further rail has a goroutine that polls it, and then takes it to its end. Everything
// else runs under the engine's lock.
package stripe
