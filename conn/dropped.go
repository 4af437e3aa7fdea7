package conn

import (
	"runtime"
	"time"
)

// The Transport and the library's goroutines refer to every connection and listener, so
// none of those is ever garbage. The application therefore gets a userConn or a
// userListener, to which nothing else refers. Their methods keep them alive until they
// return, because a call that blocks may be the application's last use.

// whenDropped runs end once user is garbage. It may block, and so gets a goroutine.
func whenDropped[T any](t *Transport, user *T, end func()) runtime.Cleanup {
	if t.keepsDropped || inBubble() {
		return runtime.Cleanup{}
	}
	return runtime.AddCleanup(user, func(end func()) { go end() }, end)
}

// inBubble reports whether the caller runs under testing/synctest, whose clock has no
// monotonic reading. A cleanup runs outside the bubble, and would abort the process by
// touching its channels.
func inBubble() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the difference that is sought.
}
