//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import "os"

const (
	siwVendor  = 0x626d74
	siwCQESize = 32

	// The kernel maps each ring of a context at the lowest offset where it fits.
	// The siw provider mistakes this offset for "no ring", so it always fails to
	// create a CQ or QP whose ring starts there.
	siwBadOffset = 0x90000
)

// newSiwGuard makes a two-page CQ whose second page is at siwBadOffset, so that
// no ring can start there. The context must have no rings yet.
func newSiwGuard(context *C.struct_ibv_context) (*C.struct_ibv_cq, error) {
	page := os.Getpagesize()
	// A ring is a power of two of entries, and then a control word.
	pages := func(depth int) int { return depth*siwCQESize/page + 1 }

	for gap := siwBadOffset/page - 1; gap > 0; {
		depth := 1
		for pages(2*depth) <= gap {
			depth *= 2
		}
		filler, err := createCQ(context, depth, 0, nil, 0)
		if err != nil {
			return nil, err
		}
		defer destroyCQ(filler) //nolint:errcheck // At worst it lasts as long as the context.
		gap -= pages(depth)
	}
	return createCQ(context, page/siwCQESize, 0, nil, 0)
}
