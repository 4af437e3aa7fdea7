package rig

import (
	"bytes"
	"strings"
	"sync"
)

// A LockedBuffer collects what several goroutines write.
type LockedBuffer struct {
	Mu   sync.Mutex
	Text bytes.Buffer
}

func (b *LockedBuffer) Write(p []byte) (int, error) {
	b.Mu.Lock()
	defer b.Mu.Unlock()
	return b.Text.Write(p)
}

// Lines returns the lines so far, without the empty ones.
func (b *LockedBuffer) Lines() []string {
	b.Mu.Lock()
	defer b.Mu.Unlock()
	return strings.FieldsFunc(b.Text.String(), func(r rune) bool { return r == '\n' })
}
