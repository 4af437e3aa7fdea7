package engine

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/rdma"
)

// A Mapper makes the mappings of a [buffer.Pool], such that a link on Host can
// register them within its budget.
type Mapper struct{ Host *rdma.Host }

// Map implements [buffer.Mapper].
func (m Mapper) Map(n int) (buffer.Mapping, error) {
	memory, err := m.Host.Map(n)
	if err != nil {
		return nil, err
	}
	return memory, nil
}

// Adopt implements [buffer.Mapper].
func (m Mapper) Adopt(bytes []byte, readOnly bool) buffer.Mapping {
	return m.Host.Adopt(bytes, readOnly)
}

// pin registers part's mapping with qp's device. It returns nil where that cannot be done.
func pin(qp *rdma.QueuePair, part buffer.Part) *rdma.Pin {
	memory, ok := part.Mapping().(*rdma.Memory)
	if !ok {
		return nil
	}
	registered, _ := qp.Pin(memory) // Copying does the same, whatever the cause.
	return registered
}

// openTarget is the link's [buffer.Opener].
func (l *Link) openTarget(m buffer.Mapping, bytes []byte, read, write bool) (buffer.Target, error) {
	target, err := l.qp.Grant(m.(*rdma.Memory), bytes, read, write)
	if err != nil {
		return nil, err
	}
	return target, nil
}
