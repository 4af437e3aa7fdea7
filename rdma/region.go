package rdma

import (
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/verbs"
)

// hugePage is the size of a transparent huge page on hosts with pages of 4 KiB.
const hugePage = 2 << 20

// A region is mapped, registered memory that is counted in the budget.
type region struct {
	dev     *device
	mem     []byte
	raw     verbs.Region
	loan    bool
	inPlace bool // The mapping belongs to a Memory, and outlives the region.
}

// relaxed is for memory that is read only after a completion, and whose bytes the device
// writes at most once between two. It lets the host's PCIe bridges reorder the writes,
// which some need to reach the card's bandwidth. A window is not such memory: one Put may
// overwrite another, and the application may watch its bytes.
const relaxed = verbs.RelaxedOrdering

// register drops relaxed from access where the libraries or the kernel refuse it.
func (d *device) register(mem []byte, access verbs.Access) (verbs.Region, error) {
	if access&relaxed == 0 || d.lacks(card.RelaxedOrdering) {
		return d.raw.Register(mem, access&^relaxed)
	}
	raw, refusal := d.raw.Register(mem, access)
	if !isUnsupported(refusal) {
		return raw, refusal
	}
	raw, err := d.raw.Register(mem, access&^relaxed)
	if err == nil {
		d.giveUp(card.RelaxedOrdering, "register memory with relaxed ordering", refusal)
	}
	return raw, err
}

// pin maps and registers between least and most bytes: the largest power of two that
// the budget and the kernel allow. The caller holds b.mu and a reference to dev.
func (b *budget) pin(dev *device, least, most int, access verbs.Access, loan bool) (region, error) {
	least = 1 << bits.Len(uint(max(least, pageSize)-1)) // The kernel counts whole pages.
	room := b.makeRoom(int64(least), loan)
	if room < int64(least) {
		if loan {
			b.noteRefusal()
			return region{}, ErrNoLoan
		}
		return region{}, b.refuse(int64(least), nil)
	}

	n := least
	for 2*n <= most && int64(2*n) <= room {
		n *= 2
	}
	for ; ; n /= 2 {
		r := region{dev: dev, loan: loan}
		var err error
		r.mem, err = mapMemory(n)
		if err == nil {
			r.raw, err = dev.register(r.mem, access)
			if err == nil {
				dev.retain()
				b.add(int64(n), loan)
				return r, nil
			}
			unmapMemory(r.mem)
		}
		if n == least {
			err = b.kernelRefused(dev.name, int64(n), err)
			if loan {
				err = fmt.Errorf("%w: %w", ErrNoLoan, err)
			}
			return region{}, err
		}
	}
}

// pinInPlace registers mem, which is mapped already, as a loan. The caller holds
// b.mu and a reference to dev. The memory may be of any size, so b.mu is let go
// while the device works, with the bytes reserved.
func (b *budget) pinInPlace(dev *device, mem []byte, access verbs.Access) (region, error) {
	need := pagesOf(mem)
	b.refresh()
	if need > b.loanLimit() {
		return region{}, ErrNoLoan // It could never fit, so other loans are not recalled for it.
	}
	room := b.makeRoom(need, true)
	if room < need {
		b.noteRefusal()
		return region{}, ErrNoLoan
	}
	b.add(need, true)
	b.mu.Unlock()
	raw, err := dev.register(mem, access)
	b.mu.Lock()
	if err != nil {
		b.add(-need, true)
		return region{}, fmt.Errorf("%w: %w", ErrNoLoan, b.kernelRefused(dev.name, need, err))
	}
	dev.retain()
	return region{dev: dev, mem: mem, raw: raw, loan: true, inPlace: true}, nil
}

// pagesOf returns the size of the pages that mem touches, which is what the
// kernel counts.
func pagesOf(mem []byte) int64 {
	page := int64(pageSize)
	return (int64(addressOf(mem))%page + int64(len(mem)) + page - 1) / page * page
}

// unpin undoes pin or pinInPlace. The caller holds b.mu.
func (b *budget) unpin(r region) {
	// Should this fail, the device keeps the pages that it has, and unmapping
	// still puts them out of the process's reach.
	_ = r.raw.Close()
	b.add(-pagesOf(r.mem), r.loan)
	if !r.inPlace {
		unmapMemory(r.mem)
	}
	r.dev.release()
}

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }
