package bench

import "encoding/binary"

// stride is odd, so no two words of a message are equal.
const stride = 0x9e3779b97f4a7c15

// mix is the finaliser of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// A pattern gives the content of each message in one direction of one
// connection, so that a stale, shifted or misdelivered message is caught.
type pattern uint64

func newPattern(from, to, lane int) pattern {
	return pattern(mix(uint64(from)<<40 | uint64(to)<<20 | uint64(lane)))
}

// next moves on to the next message, and returns its first word.
func (p *pattern) next() uint64 {
	*p++
	return mix(uint64(*p))
}

func fill(p []byte, word uint64) {
	for ; len(p) >= 8; p, word = p[8:], word+stride {
		binary.LittleEndian.PutUint64(p, word)
	}
	for i := range p {
		p[i] = byte(word >> (8 * i))
	}
}

// firstWrong returns the first offset at which p is not as fill leaves it, or -1.
func firstWrong(p []byte, word uint64) int {
	at := 0
	for ; len(p)-at >= 8 && binary.LittleEndian.Uint64(p[at:]) == word; at += 8 {
		word += stride
	}
	for ; at < len(p); at, word = at+1, word>>8 {
		if p[at] != byte(word) {
			return at
		}
	}
	return -1
}

// firstWrongFrom is firstWrong for bytes that were cut from the given offset of what fill left.
func firstWrongFrom(p []byte, word uint64, offset int) int {
	word += uint64(offset/8) * stride
	head := min(8-offset%8, len(p))
	if at := firstWrong(p[:head], word>>(8*(offset%8))); at >= 0 {
		return at
	}
	if at := firstWrong(p[head:], word+stride); at >= 0 {
		return head + at
	}
	return -1
}
