//go:build linux && cgo

package verbs

// static void vl_look_at(void *p) {}
import "C"

import "unsafe"

// IsGoMemory reports whether mem belongs to Go's runtime. Only cgo's pointer check
// can tell, and it does so by panicking. GODEBUG=cgocheck=0 turns that check off, and
// IsGoMemory then returns false for all memory.
func IsGoMemory(mem []byte) (is bool) {
	defer func() { is = recover() != nil }()
	holder := &struct{ first *byte }{unsafe.SliceData(mem)}
	C.vl_look_at(unsafe.Pointer(holder))
	return false
}
